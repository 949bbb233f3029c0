#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=2
#SBATCH --job-name=tiny
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/FOLDER/queued/logs/slurm_%j.log
#SBATCH --requeue
#SBATCH --signal=B:USR2@120

# setup
export PYTHONUNBUFFERED=1

# command
export SUBMITIT_EXECUTOR=slurm
exec /PYTHON -P -m launcher.jobs.batch /FOLDER/queued
