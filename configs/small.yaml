# For tens of thousands of pairs, and any time budget. Chosen on Multi30k's validation set; the layout is T5Gemma's.
data: {vocab_size: 4000}
model:
  d_model: 192
  heads: 4
  d_ff: 512
  encoder_layers: 3
  decoder_layers: 2
  positions: rotary
  norm: sandwich
  norm_type: rms
  activation: swiglu
  bias: false
  dropout: 0.3
train:
  steps: 4000
  batch_tokens: 2048
  optimizer: muon
  schedule: constant
  lr: 1.2e-2
  muon_scale: 0.33
  warmup: 25
  cooldown: 0.9
  weight_decay: 0.3
  dropout_epochs: 12
  log_every: 50
  eval_every: 1000
  save_every: 500
