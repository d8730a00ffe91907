#!/bin/bash
# Edit the resources, activate your environment, then: sbatch slurm/multi-node.sh CONFIG [key=value ...]
#SBATCH --job-name=seqloom
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# Five minutes before the limit, the run saves, and the job requeues itself.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# If NCCL picks the wrong network, name it here: export NCCL_SOCKET_IFNAME=ib0
# CONFIG is read again at each requeue, so leave it unchanged.
exec seqloom job "$@"
