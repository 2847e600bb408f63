#!/usr/bin/env bash
# Usage: scripts/demo.sh [CHECKPOINT]
#
# Installs what is missing and builds build/qdist. Then quantizes a checkpoint on several ranks, verifies the
# archive and restores it. CHECKPOINT is a file or a Hugging Face folder, and is only read; without it, the demo
# makes a small one. The results go to a new folder under build/demo.
#
#   RANKS   how many ranks to run on; 4 by default
#   SCHEME  how to quantize; int8 by default
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    print_help
    exit
fi
if (($# > 1)); then
    print_help >&2
    exit 2
fi

input=
if (($# == 1)); then
    [[ -e $1 ]] || die "$1: no such file or folder"
    # Links stay unresolved: in Hugging Face's cache they lead to blobs with no name and no neighbours.
    input=$1
    [[ $input == /* ]] || input=$PWD/$input
    if [[ $BUILD_DIR/demo/ == "$(realpath -- "$input")"/* ]]; then
        die "the results would land inside $1. Set QDIST_BUILD_DIR to a folder outside it."
    fi
fi

# Shows a command as it could be typed, then runs it.
run() {
    printf '\n$%s\n' "$(printf ' %q' "$@")"
    "$@" </dev/null
}

require_packages build
configure "$BUILD_DIR"
# All that `cmake --install` takes, and none of the tests that this folder may be configured for.
build "$BUILD_DIR" installed_files
allow_mpirun_anywhere

mkdir -p "$BUILD_DIR/demo"
results=$(mktemp -d "$BUILD_DIR/demo/run-XXXX")
trap 'rmdir --ignore-fail-on-non-empty "$results"' EXIT
cd "$results"
say "Working in $results"

parallel_qdist=(mpirun -n "${RANKS:-4}" ../../qdist)
if [[ -z $input ]]; then
    input=model
    run "${parallel_qdist[@]}" synth "$input" --params 50M
fi

# With no suffix, `restore` gives back the source's form; a file keeps its suffix so that other tools know it.
restored=restored
name=${input##*/}
if [[ -f $input && $name =~ \.(safetensors|h5|hdf5)$ ]]; then restored+=${BASH_REMATCH[0]}; fi

run "${parallel_qdist[@]}" convert "$input" model.qd --scheme "${SCHEME:-int8}"
run "${parallel_qdist[@]}" verify model.qd --against "$input"
run "${parallel_qdist[@]}" restore model.qd "$restored"
run tar tvf model.qd

printf '\nProgram:   %s\nArchive:   %s\nRestored:  %s\n' "$BUILD_DIR/qdist" "$results/model.qd" "$results/$restored"
