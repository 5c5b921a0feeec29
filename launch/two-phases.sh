#!/usr/bin/env bash
# Train FOLDER/phase1, then FOLDER/phase2 from it: on this machine, or on the hosts of PRETRAIN_HOSTFILE.
# Flags go to both phases, unless they follow --phase1 or --phase2. The same command resumes.
#
#   launch/two-phases.sh bert-phase1 bert-phase2 FOLDER --data corpus --phase2 --micro-batch-size 16

source "$(dirname "$0")/common.sh"
two_phases mpirun_pretrain "$@"
