# English number and date phrases to Chinese. The corpus is synthetic, and is made on the spot.
data: {train: synthetic, vocab_size: 500}
model: {d_model: 128, heads: 4, d_ff: 256, encoder_layers: 2, decoder_layers: 2, dropout: 0}
train:
  steps: 400
  batch_tokens: 1024
  optimizer: muon
  lr: 8.0e-3
  warmup: 30
  cooldown: 0.4
  log_every: 20
  eval_every: 200
