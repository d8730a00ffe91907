"""Training under SLURM: `submit` writes and queues the batch script, and `job` runs inside it."""
