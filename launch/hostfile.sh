#!/usr/bin/env bash
# Train on several machines that share a file system, with one rank for each slot of a hostfile.
# Its lines read `HOST:8` for MPICH, and `HOST slots=8` for Open MPI.
#
#   launch/hostfile.sh hosts.txt --data corpus --model base --output-dir run

source "$(dirname "$0")/common.sh"
[[ ${1:-} && $1 != -* ]] || fail "usage: $0 HOSTFILE [FLAG...]"
PRETRAIN_HOSTFILE=$1 mpirun_pretrain "${@:2}"
