out: run
seed: 1
data:
  train:
    source: text.en
    target: text.zh
  valid:
    source: text.en
    target: text.zh
  vocab_size: 350
  max_length: 256
model:
  d_model: 16
  heads: 2
  d_ff: 16
  encoder_layers: 1
  decoder_layers: 1
  norm: pre
  norm_type: layer
  positions: sinusoidal
  activation: relu
  bias: true
  tie_embeddings: true
  dropout: 0.0
  embedding_dropout: null
  attention_dropout: 0.0
  ff_dropout: 0.0
train:
  steps: 60
  batch_tokens: 40
  optimizer: muon
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-09
  weight_decay: 0.0
  schedule: noam
  lr: 0.03
  lr_factor: null
  warmup: 10
  cooldown: 0.0
  clip: 1.0
  label_smoothing: 0.1
  log_every: 30
  eval_every: 100
  save_every: 100
  keep_checkpoints: 3
  from: null
hardware:
  strategy: auto
  precision: fp32
  micro_tokens: 405504
  compile: false
  deterministic: false
  offload_optimizer: false
  offload_parameters: false
  checkpoint_activations: false
  deepspeed_config: null
  memory_gb: null
  hang_minutes: 20.0
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
