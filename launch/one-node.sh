#!/usr/bin/env bash
# Train on this machine, with one rank for each GPU, or PRETRAIN_RANKS_PER_NODE of them.
#
#   launch/one-node.sh --data corpus --model base --output-dir run

source "$(dirname "$0")/common.sh"
PRETRAIN_HOSTFILE='' mpirun_pretrain "$@"
