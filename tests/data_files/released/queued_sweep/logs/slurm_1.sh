#!/bin/bash

# Parameters
#SBATCH --array=0-1
#SBATCH --cpus-per-task=2
#SBATCH --job-name=tiny
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/FOLDER/queued_sweep/logs/slurm_%A_%a.log
#SBATCH --requeue
#SBATCH --signal=B:USR2@120

# setup
export PYTHONUNBUFFERED=1

# command
export SUBMITIT_EXECUTOR=slurm
case "$SLURM_ARRAY_TASK_ID" in
  0) exec /PYTHON -P -m launcher.jobs.batch /FOLDER/queued_sweep/0 /FOLDER/queued_sweep ;;
  1) exec /PYTHON -P -m launcher.jobs.batch /FOLDER/queued_sweep/1 /FOLDER/queued_sweep ;;
esac
