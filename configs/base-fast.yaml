# `base`'s size with `small`'s layout and recipe, which need far fewer updates there. Never trained to its end.
data: {vocab_size: 37000}
model:
  d_model: 512
  heads: 8
  d_ff: 1408
  encoder_layers: 6
  decoder_layers: 6
  positions: rotary
  norm: sandwich
  norm_type: rms
  activation: swiglu
  bias: false
  dropout: 0.1
train:
  steps: 40000
  batch_tokens: 25000
  optimizer: muon
  schedule: constant
  lr: 3.0e-3
  muon_scale: 0.33
  warmup: 500
  cooldown: 0.9
  weight_decay: 0.1
  dropout_epochs: 3
  log_every: 100
  eval_every: 2000
  save_every: 2000
