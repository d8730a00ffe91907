# accelerate launch --config_file multi-gpu.yaml --num_processes N -m seqloom train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8
