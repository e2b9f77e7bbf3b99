#!/usr/bin/env bash
# Trains until the run is done, however often Slurm takes its nodes away:
#
#     sbatch --gpus-per-node=8 --ntasks-per-node=8 deploy/train.sbatch --config job.toml
#
# The arguments go to `shardwright train`, and must name an --out that the nodes share.
#
#SBATCH --job-name=shardwright
#SBATCH --nodes=2
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Every task gets SIGUSR1 five minutes before the time limit. Allow for a step and a save.
#SBATCH --signal=USR1@300
set -u

srun shardwright train --resume "$@"
status=$?

# 75 means that the run has saved and stopped, so `shardwright stop` requeues it too. To end it for
# good, use scancel, which also lets it save.
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
