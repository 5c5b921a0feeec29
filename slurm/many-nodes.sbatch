#!/usr/bin/env bash
# Train on several nodes. The job saves and requeues itself before its time limit, until the run is done.
#
#   slurm/submit --nodes=4 many-nodes --data corpus --model large --output-dir run
#
#SBATCH --job-name=pretrain-many-nodes
#SBATCH --nodes=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append

source "${PRETRAIN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/common.sh" || exit 2
run_job slurm_pretrain "$@"
