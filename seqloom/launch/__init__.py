"""How work is started: the command line, and SLURM jobs."""
