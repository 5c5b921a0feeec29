#!/usr/bin/env bash
# Train FOLDER/phase1, then FOLDER/phase2 from it, requeueing as often as it takes.
# Flags go to both phases, unless they follow --phase1 or --phase2.
#
#   slurm/submit --nodes=4 two-phases nvidia-large-phase1 nvidia-large-phase2 FOLDER --data corpus
#
#SBATCH --job-name=pretrain-two-phases
#SBATCH --nodes=2
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append

source "${PRETRAIN_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/common.sh" || exit 2
run_job two_phases slurm_pretrain "$@"
