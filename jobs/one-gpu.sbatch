#!/bin/bash
# sbatch jobs/one-gpu.sbatch CONFIG RUN [OPTION...]
#SBATCH --job-name=lattice-flows
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@60

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" lattice-flows run "$1" --out "$2" "${@:3}"
