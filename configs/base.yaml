# The base model and recipe of "Attention Is All You Need" (Vaswani et al. 2017).
data: {vocab_size: 37000}
model: {d_model: 512, heads: 8, d_ff: 2048, encoder_layers: 6, decoder_layers: 6, norm: post, dropout: 0.1}
train:
  steps: 100000
  batch_tokens: 25000
  lr_factor: 1
  warmup: 4000
  log_every: 100
  eval_every: 2000
  save_every: 2000
