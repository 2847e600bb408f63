#!/usr/bin/env bash
# Usage: sbatch [SBATCH_OPTION...] scripts/slurm/job.sh [OPTION...] COMMAND INPUT OUTPUT [QDIST_OPTION...]
#
# Runs `qdist convert`, `restore` or `calibrate` on all tasks of a job. Ahead of the time limit it stops qdist and
# requeues the job, which then resumes.
#   --launcher=WORDS  what starts the ranks: mpirun by default, or such as 'srun --mpi=pmix'
#   --qdist=PATH      the program: by default the one built or installed with this script, or else the one on PATH
#
#   sbatch --nodes=4 --ntasks-per-node=32 --time=30 scripts/slurm/job.sh convert Llama llama.qd --scheme int4

#SBATCH --job-name=qdist
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# First of all, because the signal would otherwise end this shell.
trap 'must_stop=true' USR1
set -u

readonly WRONG_USAGE=2 STOPPED=75 MAX_IDLE_RESTARTS=2 PATIENCE_SECONDS=30

say() {
    printf 'qdist job: %s\n' "$*" >&2
}

refuse() {
    say "$@"
    exit "$WRONG_USAGE"
}

# The last task of an array has the array's own number, which alone would stand for all tasks.
job_id() {
    if [[ $SLURM_JOB_ID == "${SLURM_ARRAY_JOB_ID:-}" ]]; then
        echo "${SLURM_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        echo "$SLURM_JOB_ID"
    fi
}

# sbatch runs a copy of this script, but Slurm knows the original, which it may print with its arguments.
find_qdist() {
    local original folder program
    original=$(squeue --noheader --jobs="$(job_id)" --format=%o)
    folder=$(dirname -- "$(realpath -m -- "${original%"$submitted_words"}")")
    for program in "$folder/../../build/qdist" "$folder/../../../bin/qdist"; do
        if [[ -x $program ]]; then echo "$program" && return; fi
    done
    echo qdist
}

# A number that changes with all work that is finished, and is 0 without any. A conversion's journal grows with
# each run of slices, and a forward pass's starts with its last layer. --calibrate has a folder of such jobs.
measure_progress() {
    local state
    state=$(find "$output"{,/,.calibration}.qdist-partial -maxdepth 3 -type f -size +0 \
        \( -name journal -printf '%s\n' -exec od -An -N40 {} \; -o -path '*.calibration.*' -printf '%f\n' \) 2>/dev/null)
    if [[ $state ]]; then sort <<<"$state" | cksum | cut -d ' ' -f 1; else echo 0; fi
}

# A launcher that is still starting dies of SIGUSR1, so the signal goes to a rank on this host. Ranks ignore it
# until qdist catches it, so it is repeated. The launcher is left for a job that has no rank within reach.
keep_asking_to_stop() {
    local n_seconds rank_pid
    for ((n_seconds = 0; ; n_seconds++)); do
        kill -0 "$launcher_pid" || return
        if read -r rank_pid <"$pid_folder/$(uname -n)"; then kill -USR1 "$rank_pid"; fi
        if ((n_seconds == PATIENCE_SECONDS)); then touch "$pid_folder/.launcher" && kill -USR1 "$launcher_pid"; fi
        sleep 1
    done
} 2>/dev/null

run_ranks() {
    # shellcheck disable=SC2016 # each rank expands it
    local become_rank='trap "" USR1; [ ! -w "$1" ] || echo $$ >>"$1/$(uname -n)"; shift; exec "$@"'
    "${launcher[@]}" sh -c "$become_rank" sh "$pid_folder" "$@" </dev/null &
    launcher_pid=$!
    trap 'must_stop=true; keep_asking_to_stop &' USR1
    if [[ -v must_stop ]]; then keep_asking_to_stop & fi
    # A signal ends a wait early.
    while kill -0 "$launcher_pid" 2>/dev/null; do wait "$launcher_pid"; done
    trap '' USR1
    wait "$launcher_pid"
}

# A launcher that has passed a signal on may exit with 0 whatever became of the ranks. Where that is in doubt,
# the job counts as stopped: the next run finishes the output, or finds it complete.
may_be_unfinished() {
    [[ -e $pid_folder/.launcher ]] || { [[ -v must_stop ]] && (($(measure_progress) > 0)); }
}

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= MAX_IDLE_RESTARTS && $(measure_progress) == earlier_progress)); then
        say 'not requeued, because this run finished nothing new; submit it again with more time or more nodes'
        return
    fi
    say 'requeueing, to resume in the next run'
    scontrol requeue "$(job_id)" || say 'Slurm would not requeue the job; submit it again to resume'
}

launcher=(mpirun) qdist='' submitted_words=${submitted_words:-" $*"} # array.sh sets its own
while [[ ${1:-} == -* ]]; do
    case $1 in
    -h | --help) exec sed -n '2,/^$/s/^# \?//p' "$0" ;;
    --launcher=*) read -ra launcher <<<"${1#*=}" ;;
    --qdist=*) qdist=${1#*=} ;;
    *) refuse "$(printf 'unknown option %q' "$1"); those of sbatch go before the script, and those of qdist last" ;;
    esac
    shift
done
[[ ${1:-} =~ ^(convert|restore|calibrate)$ && ${2:--} != -* && ${3:--} != -* ]] ||
    refuse 'give convert, restore or calibrate, then the input and the output, and then the options of qdist'
[[ -n ${SLURM_JOB_ID:-} ]] || refuse 'submit this script with sbatch'
output=${3%/} qdist=${qdist:-$(find_qdist)}
command -v -- "$qdist" >/dev/null || refuse "$(printf 'cannot run %q' "$qdist"); build it, or give --qdist=PATH"
command -v -- "${launcher[0]:-}" >/dev/null ||
    refuse "$(printf 'cannot run %q' "${launcher[0]:-}"); load the MPI module, or give --launcher='srun --mpi=pmix'"

pid_folder=$(mktemp -d) || exit
trap 'rm -rf -- "$pid_folder"' EXIT
earlier_progress=$(measure_progress)
if [[ $1 == calibrate ]]; then operands=("$2" --output "$3"); else operands=("$2" "$3"); fi
run_ranks "$qdist" "$1" "${operands[@]}" --resume "${@:4}"
status=$?
if ((status == 0)) && may_be_unfinished; then status=$STOPPED; fi
if ((status == STOPPED)); then requeue; fi
exit "$status"
