# The big model and recipe of "Attention Is All You Need" (Vaswani et al. 2017).
data: {vocab_size: 37000}
model: {d_model: 1024, heads: 16, d_ff: 4096, encoder_layers: 6, decoder_layers: 6, norm: post, dropout: 0.3}
train:
  steps: 300000
  batch_tokens: 25000
  lr_factor: 1
  warmup: 4000
  log_every: 100
  eval_every: 2000
  save_every: 2000
