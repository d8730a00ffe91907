# For tens of thousands of pairs. Chosen on Multi30k's validation set; the layout is T5Gemma's.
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
  dropout: 0.25
train:
  steps: 1200
  batch_tokens: 4096
  optimizer: muon
  lr: 1.4e-2
  warmup: 100
  cooldown: 0.5
  weight_decay: 0.1
  log_every: 20
  eval_every: 400
  save_every: 200
