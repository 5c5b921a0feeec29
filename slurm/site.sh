# shellcheck shell=bash
# Everything that differs between clusters. slurm/submit reads it, and so does each job as it starts.
# A value written as ${NAME:-default} is used only if the environment does not set NAME.

# export SBATCH_PARTITION=gpu
# export SBATCH_ACCOUNT=my-project
# export SBATCH_TIMELIMIT=24:00:00
# export SBATCH_SIGNAL=B:USR1@600 # seconds before the limit: enough for one step and two checkpoints

# The shape of a node. With no GPUs, set PRETRAIN_GPUS_PER_NODE to 0.
PRETRAIN_RANKS_PER_NODE=${PRETRAIN_RANKS_PER_NODE:-8}
PRETRAIN_GPUS_PER_NODE=${PRETRAIN_GPUS_PER_NODE:-$PRETRAIN_RANKS_PER_NODE}
PRETRAIN_CPUS_PER_RANK=${PRETRAIN_CPUS_PER_RANK:-4}
PRETRAIN_GB_PER_RANK=${PRETRAIN_GB_PER_RANK:-16} # of host memory; 0 leaves it to the site's default

# Every node must see the cache. To share it with the jobs, source this file on the login node too.
export PRETRAIN_CACHE_DIR=${PRETRAIN_CACHE_DIR:-${SCRATCH:-${SLURM_SUBMIT_DIR:-$PWD}}/pretrain-cache}

# What starts the ranks: srun or mpirun. With PRETRAIN_SRUN_MPI=none, srun's ranks use no MPI at all.
PRETRAIN_LAUNCHER=${PRETRAIN_LAUNCHER:-srun}
PRETRAIN_SRUN_MPI=${PRETRAIN_SRUN_MPI:-pmi2}
PRETRAIN_MAX_REQUEUES=${PRETRAIN_MAX_REQUEUES:-100}

# Runs on the job's first node, and the ranks inherit what it exports.
set_up_job() {
    # module load cuda openmpi
    # PRETRAIN_PYTHON=/path/to/venv/bin/python # default: the repository's .venv, or else PATH's
    # PRETRAIN_MPIRUN=mpirun                   # default: the one beside that Python

    # export NCCL_SOCKET_IFNAME=ib0 GLOO_SOCKET_IFNAME=ib0
    # export NCCL_IB_HCA=mlx5
    export NCCL_DEBUG=${NCCL_DEBUG:-WARN}

    # Compute nodes are often offline. They find in HF_HOME what you fetched on the login node, so if your home folder
    # is small, set HF_HOME in your shell's profile and not here.
    export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
}
