#!/usr/bin/env bash
# Train on one node. The job saves and requeues itself before its time limit, until the run is done.
#
#   slurm/submit one-node --data corpus --model base --output-dir run
#
#SBATCH --job-name=pretrain-one-node
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append

source "${PRETRAIN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/common.sh" || exit 2
run_job slurm_pretrain "$@"
