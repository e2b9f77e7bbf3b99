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
most_failures=3

# After `shardwright stop` the status is 0, as when the run is done, so the job ends here.
srun shardwright train --device cuda --resume --stop-status 0 "$@"
status=$?
((status != 0)) || exit 0

# 75 means that a signal made the run save and stop. Any other failure may pass as well, be it a GPU
# that is not ready or a mount that is not there yet. Those in a row are counted in the job's comment.
comment=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %k)
comment=${comment#"(null)"}
failures=0
if [[ $comment =~ ^(.*)\[failures:\ ([0-9]+)\]$ ]]; then
  comment=${BASH_REMATCH[1]}
  failures=${BASH_REMATCH[2]}
fi
failures=$((status == 75 ? 0 : failures + 1))
if ((failures <= most_failures)) &&
  { scontrol update JobId="$SLURM_JOB_ID" Comment="${comment}[failures: $failures]" || ((status == 75)); }
then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
