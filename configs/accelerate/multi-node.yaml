# On each machine, with its own RANK from 0, and the ADDRESS of machine 0:
# accelerate launch --config_file multi-node.yaml --machine_rank RANK --main_process_ip ADDRESS -m seqloom train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
