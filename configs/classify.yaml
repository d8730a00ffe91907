# A label for each short text, from thousands of examples. Checked on a split of banking77's training file.
task: classify
data: {vocab_size: 2000, subword_sampling: 0.1}
model:
  d_model: 128
  heads: 4
  d_ff: 384
  encoder_layers: 2
  decoder_layers: 0
  positions: rotary
  norm_type: rms
  activation: swiglu
  bias: false
  dropout: 0.2
train:
  steps: 1500
  batch_tokens: 128  # examples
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
