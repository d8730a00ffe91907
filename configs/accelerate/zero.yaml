# accelerate launch --config_file zero.yaml --num_processes N -m seqloom train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none  # or cpu
  offload_param_device: none  # or cpu, at stage 3
  deepspeed_multinode_launcher: standard
