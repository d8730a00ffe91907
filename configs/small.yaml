data: {vocab_size: 8000}
model:
  d_model: 256
  heads: 4
  d_ff: 512
  encoder_layers: 3
  decoder_layers: 3
  positions: rotary
  norm: sandwich
  norm_type: rms
  activation: swiglu
  bias: false
  dropout: 0.2
train:
  steps: 1400
  batch_tokens: 4096
  optimizer: muon
  lr: 8.0e-3
  warmup: 100
  cooldown: 0.5
  weight_decay: 0.1
  log_every: 20
  eval_every: 400
  save_every: 200
