# shellcheck shell=bash
# What the scripts in launch/ and slurm/ share. They source it; see docs/clusters.md.

readonly INTERRUPTED=75
repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
signalled='' cancelled='' launcher=''

trap '' PIPE # a log whose reader has gone must not end the launcher
trap 'signalled=1' USR1 USR2 XCPU
trap 'signalled=1 cancelled=1' TERM HUP
trap '[[ $cancelled && $launcher ]] && signal_launcher KILL "$launcher"; signalled=1 cancelled=1' INT

fail() {
    printf '%s\n' "$1" >&2
    exit 2
}

# Sets `python` to a full path, which other nodes can run whatever their PATH.
find_python() {
    local name=python
    [[ -x $repository/.venv/bin/python ]] && name=$repository/.venv/bin/python
    python=$(command -v -- "${PRETRAIN_PYTHON:-$name}") || fail "no ${PRETRAIN_PYTHON:-$name}: set PRETRAIN_PYTHON"
    [[ $python == /* ]] || python=$PWD/$python
}

# Sets `mpirun` to the launcher and its options, and `open_mpi` if that is its kind.
find_mpirun() {
    local name=mpirun variable
    [[ -x ${python%/*}/mpirun ]] && name=${python%/*}/mpirun
    mpirun=("${PRETRAIN_MPIRUN:-$name}") open_mpi=''
    command -v -- "${mpirun[0]}" >/dev/null || fail "no ${mpirun[0]}: set PRETRAIN_MPIRUN"
    if [[ $("${mpirun[0]}" --version 2>&1) =~ Open\ ?(MPI|RTE) ]]; then
        # By default Open MPI binds a rank to one core, and gives other hosts none of this environment.
        mpirun+=(--bind-to none) open_mpi=1
        for variable in $(compgen -e); do
            case $variable in
            CUDA_VISIBLE_DEVICES) [[ ${SLURM_JOB_ID:-} ]] || mpirun+=(-x "$variable") ;; # Slurm gives each node its own
            PATH | LD_LIBRARY_PATH | CC | MPI4PY_* | MASTER_* | PRETRAIN_* | NCCL_* | GLOO_* | UCX_* | FI_* | OFI_* | HF_* | \
                OMP_* | MKL_* | TRITON_* | CUDA_* | CUBLAS_* | TORCH_* | PYTORCH_* | WANDB_* | MLFLOW_*)
                mpirun+=(-x "$variable")
                ;;
            esac
        done
    fi
}

# SIGNAL PID: Intel's mpirun, and some sites' srun, is a shell script that runs the real launcher as a child.
# A signal would kill the script, and the ranks would never receive it.
signal_launcher() {
    local children=() child
    if [[ $(readlink "/proc/$2/exe") =~ /(ba|da|k|z)?sh$ ]]; then
        mapfile -t children < <(grep -lx "PPid:[[:space:]]$2" /proc/[0-9]*/status | cut -d/ -f3)
    fi
    for child in "${children[@]}"; do
        signal_launcher "$1" "$child"
    done
    ((${#children[@]})) || kill "-$1" "$2"
} 2>/dev/null

# Runs a launcher to its end. Every signal reaches it as SIGUSR1: after any other, Open MPI leaves no time to save.
supervise() {
    local code ticks=0
    [[ $signalled ]] && return $INTERRUPTED
    set -m # a process group of its own, so that Ctrl-C does not reach it directly
    "$@" </dev/null &
    launcher=$!
    set +m
    while kill -0 "$launcher" 2>/dev/null; do
        # Repeated, as a launcher that is still starting its ranks may drop it.
        [[ $signalled ]] && ((ticks++ % 50 == 0)) && signal_launcher USR1 "$launcher"
        sleep 0.2
    done
    wait "$launcher"
    code=$? launcher=''
    [[ $signalled && $code != 0 ]] && return $INTERRUPTED
    return $code
}

# FLAG...: `python -m pretrain` on the hosts of PRETRAIN_HOSTFILE, or else on this one.
mpirun_pretrain() {
    local ranks=${PRETRAIN_RANKS_PER_NODE:-}
    find_python
    find_mpirun
    if [[ ${PRETRAIN_HOSTFILE:-} ]]; then
        [[ -s $PRETRAIN_HOSTFILE ]] || fail "the hostfile $PRETRAIN_HOSTFILE is missing or empty"
        mpirun+=(-hostfile "$PRETRAIN_HOSTFILE")
    else
        [[ $ranks ]] || ranks=$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))') || return
        mpirun+=(-np "$ranks" ${open_mpi:+--oversubscribe})
    fi
    supervise "${mpirun[@]}" "$python" -m pretrain "$@"
}

is_finished() {
    grep -qs '"state": "finished"' -- "$1/status.json"
}

# RUNNER CONFIG1 CONFIG2 FOLDER [FLAG...] [--phase1 FLAG...] [--phase2 FLAG...]
two_phases() {
    (($# >= 4)) && [[ $2 != -* && $3 != -* && $4 != -* ]] ||
        fail 'give CONFIG1 CONFIG2 FOLDER [FLAG...] [--phase1 FLAG...] [--phase2 FLAG...]'
    local runner=$1 first=(--config "$2") second=(--config "$3") folder=$4 word phase=both
    shift 4
    for word; do
        case $word in
        --phase1 | --phase2) phase=$word ;;
        *)
            [[ $phase == --phase2 ]] || first+=("$word")
            [[ $phase == --phase1 ]] || second+=("$word")
            ;;
        esac
    done
    if ! is_finished "$folder/phase1"; then
        "$runner" "${first[@]}" --output-dir "$folder/phase1" || return
        is_finished "$folder/phase1" || return 0 # it stopped as asked
    fi
    "$runner" "${second[@]}" --init-from "$folder/phase1" --output-dir "$folder/phase2"
}
