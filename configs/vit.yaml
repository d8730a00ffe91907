# A Vision Transformer for thousands of small images. Checked on a split of the training part of scikit-learn's digits.
task: image
model:
  image_size: 32
  patch_size: 8
  d_model: 96
  heads: 4
  d_ff: 256
  encoder_layers: 3
  decoder_layers: 0
  positions: learned
  activation: gelu
  dropout: 0.1
train:
  steps: 1000
  batch_tokens: 64  # images
  optimizer: muon
  schedule: constant
  lr: 8.0e-3
  muon_scale: 0.33
  warmup: 30
  cooldown: 0.9
  weight_decay: 0.1
  log_every: 100
  eval_every: 250
  save_every: 250
