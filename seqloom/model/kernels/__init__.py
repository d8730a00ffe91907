"""Hand-tuned paths for the CPU and the GPU. Each is tested against the plain one."""
