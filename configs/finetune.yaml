# The recipe for going on from `model.init`. It also replaces these keys of any other preset, whose rates are for
# random weights and would wreck trained ones.
model: {dropout: 0.1}
train:
  optimizer: adam
  schedule: constant
  lr: 3.0e-4
  muon_scale: 1
  warmup: 20
  cooldown: 0.5
  weight_decay: 0
  dropout_epochs: 0
