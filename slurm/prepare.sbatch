#!/usr/bin/env bash
# Tokenize a corpus, with no GPU. A requeued job keeps the parts that are done.
#
#   slurm/submit prepare --data 'text/*.txt' --output-dir corpus
#
#SBATCH --job-name=pretrain-prepare
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append

source "${PRETRAIN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/common.sh" || exit 2
run_job slurm_pretrain prepare "$@"
