# shellcheck shell=bash
# What the sbatch scripts share.

source "$(dirname "${BASH_SOURCE[0]}")/../launch/common.sh" # first, so that an early signal is not lost
source "$repository/slurm/site.sh"
set_up_job
find_python
export SLURM_EXPORT_ENV=ALL # under a site's --export=NONE, the ranks would inherit nothing of this job's set-up

# [COMMAND] FLAG...: `python -m pretrain`, on every task of the job.
slurm_pretrain() {
    # A node whose GPUs have failed must not spend the job's hours training on its CPUs.
    if [[ ${SLURM_JOB_GPUS:-} ]]; then
        case ${1:-} in
        prepare | export | report) ;;
        [a-z]*) set -- "$1" --device cuda "${@:2}" ;;
        *) set -- --device cuda "$@" ;;
        esac
    fi
    case $PRETRAIN_LAUNCHER in
    srun)
        # --gpus-per-task would hide the node's other GPUs from each rank, which can crash NCCL.
        supervise srun --kill-on-bad-exit=1 --mpi="$PRETRAIN_SRUN_MPI" ${SLURM_GPUS_PER_TASK:+--gpu-bind=none} \
            ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} "$python" -m pretrain "$@"
        ;;
    mpirun)
        # mpirun starts one task a node, whose children are the ranks: that task needs all their cores, and no PMI.
        find_mpirun
        # scancel sends SIGTERM to Open MPI's own processes too. They wait this long twice, and then kill the ranks.
        export OMPI_MCA_odls_base_sigkill_timeout=${OMPI_MCA_odls_base_sigkill_timeout:-12}
        supervise env -u SLURM_CPUS_PER_TASK -u SLURM_TRES_PER_TASK SLURM_MPI_TYPE=none \
            "${mpirun[@]}" "$python" -m pretrain "$@"
        ;;
    *) fail "PRETRAIN_LAUNCHER must be srun or mpirun, not $PRETRAIN_LAUNCHER" ;;
    esac
}

# COMMAND...: the job's work. If the warning of the time limit cuts it short, the job goes back in the queue.
run_job() {
    "$@"
    local code=$?
    if [[ $code != 0 && $signalled && ! $cancelled ]]; then
        if ((${SLURM_RESTART_COUNT:-0} < PRETRAIN_MAX_REQUEUES)); then
            echo "Requeueing job $SLURM_JOB_ID" >&2
            scontrol requeue "$SLURM_JOB_ID" || echo "Slurm will not requeue it: submit it again to resume" >&2
        else
            echo "Job $SLURM_JOB_ID has reached PRETRAIN_MAX_REQUEUES: submit it again to resume" >&2
        fi
    fi
    exit $code
}
