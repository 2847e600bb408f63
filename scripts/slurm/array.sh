#!/usr/bin/env bash
# Usage: scripts/slurm/array.sh [SBATCH_OPTION | OPTION]... COMMAND LIST OUTPUT [QDIST_OPTION...]
#
# Checks a list of checkpoints and submits itself as a job array, in which task N runs job.sh on the Nth.
# `sbatch --array=N,N...` takes it too, to run some of them. The OPTIONs are those of job.sh.
#   LIST    a path on each line, and perhaps a tab and that checkpoint's own output; `#` starts a comment
#   OUTPUT  a path in which {} stands for the checkpoint's name, less its suffix
#
#   scripts/slurm/array.sh --ntasks=16 --time=30 convert models.txt 'int8/{}.qd' --scheme int8

#SBATCH --job-name=qdist
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# First of all, because the signal would otherwise end this shell. job.sh acts on it.
trap 'must_stop=true' USR1
set -u

readonly SUFFIXES='safetensors|pt|pth|ckpt|bin|h5|hdf5|keras|nemo|npz|npy|gguf|qd'

# refuse FORMAT [ARGUMENT...]
refuse() {
    # shellcheck disable=SC2059 # callers give the format
    printf "qdist array: $1\n" "${@:2}" >&2
    exit 2
}

# Prints the list with no byte order mark and Unix line ends. PowerShell saves UTF-16.
decode_list() {
    case $(od -An -N2 -tx1 -- "$list") in
    ' ff fe' | ' fe ff') iconv -f UTF-16 -t UTF-8 -- "$list" ;;
    *) cat -- "$list" ;;
    esac | LC_ALL=C sed $'s/^\xef\xbb\xbf//; s/\r$//; s/\r/\\n/g'
}

# Takes the first path off $rest, without any quotes, and leaves it in $path.
take_path() {
    local quoted=$'^("[^"]*"|\'[^\']*\')([[:space:]].*)?$'
    rest=${rest#"${rest%%[![:space:]]*}"}
    if [[ $rest =~ $quoted ]]; then
        path=${BASH_REMATCH[1]:1:-1} rest=${BASH_REMATCH[2]}
    elif [[ $rest == '#'* ]]; then
        path='' rest=''
    else
        path=${rest%%$'\t'*}
        path=${path%% \# *}
        path=${path%"${path##*[![:space:]]}"} rest=${rest:${#path}}
    fi
    case $path in
    \~/*) path=$HOME/${path:2} ;;
    -*) path=./$path ;;
    esac
}

name_of() {
    local name=${1%"${1##*[!/]}"}
    name=${name##*/}
    if [[ $name =~ ^(.+)\.($SUFFIXES)$ ]]; then name=${BASH_REMATCH[1]}; fi
    printf '%s' "$name"
}

read_list() {
    local rest path input number=0
    [[ -f $list && -r $list ]] || refuse '%q: not a file that can be read' "$list"
    while IFS= read -r rest || [[ -n $rest ]]; do
        number=$((number + 1))
        take_path
        input=$path
        [[ -n $input ]] || continue
        take_path
        lines+=("$number") inputs+=("$input") outputs+=("${path:-${pattern//'{}'/"$(name_of "$input")"}}")
        take_path
        [[ -z $path ]] || refuse '%q, line %d: more than an input and an output' "$list" "$number"
    done < <(decode_list)
    ((${#inputs[@]})) || refuse '%q: it lists no checkpoint' "$list"
}

check_outputs() {
    local -A writers
    local real i
    mapfile -t real < <(realpath -m -- "${outputs[@]}")
    for i in "${!real[@]}"; do
        [[ -z ${writers[${real[i]}]:-} ]] ||
            refuse '%q: lines %d and %d would both write %q; on one of them, add a tab and another output' \
                "$list" "${writers[${real[i]}]}" "${lines[i]}" "${outputs[i]}"
        writers[${real[i]}]=${lines[i]}
    done
    mapfile -t real < <(realpath -m -- "${inputs[@]}")
    for i in "${!real[@]}"; do
        [[ -z ${writers[${real[i]}]:-} ]] ||
            refuse '%q: line %d would write %q, the input of line %d; choose another output' \
                "$list" "${writers[${real[i]}]}" "${inputs[i]}" "${lines[i]}"
    done
}

checksum_list() {
    printf '%s\n' "${inputs[@]}" "${outputs[@]}" | cksum
}

submit() {
    local i
    for i in "${!inputs[@]}"; do
        [[ -e ${inputs[i]} ]] || refuse '%q, line %d: %q does not exist' "$list" "${lines[i]}" "${inputs[i]}"
    done
    exec sbatch --array="1-${#inputs[@]}" "${sbatch_options[@]}" "$(realpath -- "$0")" \
        --list-checksum="$(checksum_list)" "${job_options[@]}" "$@"
}

run_task() {
    [[ -v SLURM_ARRAY_TASK_ID ]] || refuse 'give sbatch --array, or run this script without sbatch'
    local i=$((SLURM_ARRAY_TASK_ID - 1)) original
    ((${#sbatch_options[@]} == 0)) || refuse 'unknown option %q; those of sbatch go before the script' \
        "${sbatch_options[0]}"
    [[ -z $list_checksum || $list_checksum == "$(checksum_list)" ]] ||
        refuse '%q has changed since the array was submitted; submit it again' "$list"
    ((i >= 0 && i < ${#inputs[@]})) || refuse '%q has the tasks 1-%d, not %d' "$list" ${#inputs[@]} $((i + 1))
    printf 'qdist array: task %d of %d: %q into %q\n' $((i + 1)) ${#inputs[@]} "${inputs[i]}" "${outputs[i]}" >&2
    mkdir -p -- "$(dirname -- "${outputs[i]}")" || exit
    # sbatch runs a copy of this script, but Slurm knows the original, which it may print with its arguments.
    original=$(squeue --noheader --jobs="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" --format=%o) || exit
    # shellcheck source=/dev/null # it is checked by itself
    source "$(dirname -- "$(realpath -- "${original%"$submitted_words"}")")/job.sh" \
        "${job_options[@]}" "$1" "${inputs[i]}" "${outputs[i]}" "${@:4}"
}

sbatch_options=() job_options=() list_checksum='' lines=() inputs=() outputs=() submitted_words=" $*"
until [[ ${1:-convert} =~ ^(convert|restore)$ ]]; do
    case $1 in
    -h | --help) exec sed -n '2,/^$/s/^# \?//p' "$0" ;;
    --launcher=* | --qdist=*) job_options+=("$1") ;;
    --list-checksum=*) list_checksum=${1#*=} ;;
    *) sbatch_options+=("$1") ;;
    esac
    shift
done
[[ ${2:--} != -* && ${3:-} == *'{}'* ]] ||
    refuse "give convert or restore, then the list, and then an output with {} in it, such as 'out/{}.qd'"
list=$2 pattern=$3
read_list
check_outputs
if [[ ${0##*/} == slurm_script ]]; then run_task "$@"; else submit "$@"; fi
