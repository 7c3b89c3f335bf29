#!/bin/bash
# sbatch --array=0-7 jobs/scan-array.sbatch CONFIG DIRECTORY [OPTION...]
# Task K runs point K of the config's [scan]. The last task to finish writes the report.
#SBATCH --job-name=lattice-flows
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@60

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" lattice-flows scan "$1" --out "$2" \
    --index "${SLURM_ARRAY_TASK_ID:?submit with --array}" "${@:3}"
