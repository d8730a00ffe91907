# A language model for a few megabytes of text. The layout and recipe are `small`'s.
task: lm
data: {vocab_size: 4000}
model:
  d_model: 192
  heads: 4
  d_ff: 512
  encoder_layers: 0
  decoder_layers: 3
  positions: rotary
  norm_type: rms
  activation: swiglu
  bias: false
  dropout: 0.1
train:
  steps: 1500
  batch_tokens: 2048
  label_smoothing: 0
  dropout_epochs: 3
  optimizer: muon
  schedule: constant
  lr: 8.0e-3
  muon_scale: 0.33
  warmup: 30
  cooldown: 0.9
  weight_decay: 0.1
  log_every: 100
  eval_every: 500
  save_every: 500
