#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [--seconds N] [TARGET...]
#
# Installs what is missing, builds the fuzzer with clang, ASan and UBSan, and runs each target for N seconds
# (600 by default; 0 only tries the inputs that it has). With no TARGET it runs all in
# tests/fuzz/target_table.h. Under build/fuzz/:
#   corpus/TARGET/    the inputs so far, from which the next run goes on
#   faults/TARGET/    inputs that found a fault
#   TARGET.log        libFuzzer's output
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

mapfile -t known < <(sed -n 's/^TARGET(\(\w*\),.*/\1/p' "$ROOT/tests/fuzz/target_table.h")
seconds=600
targets=()
while (($#)); do
    case $1 in
    -h | --help) print_help && exit ;;
    --seconds)
        [[ ${2:-} =~ ^(0|[1-9][0-9]*)$ ]] || die '--seconds takes a whole number'
        seconds=$2
        shift
        ;;
    *)
        [[ " ${known[*]} " == *" $1 "* ]] || die "$1: no such target; there are: ${known[*]}"
        targets+=("$1")
        ;;
    esac
    shift
done
((${#targets[@]})) || targets=("${known[@]}")

require_packages build python fuzz
require_python tests/requirements.txt
folder=$BUILD_DIR/fuzz
configure "$BUILD_DIR"
build "$BUILD_DIR" qdist
CC=clang configure "$folder" -DQDIST_FUZZ=ON
build "$folder" fuzzer

say 'Writing the seeds'
(cd "$ROOT/tests" && QDIST_BINARY=$BUILD_DIR/qdist "$PYTHON" -B -m fuzz.seeds "$folder/corpus" "${targets[@]}")

# Each input is written to a file, so the scratch folder is in memory if it can be.
scratch=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
trap 'rm -rf "$scratch"' EXIT
limit=-max_total_time=$seconds
((seconds)) || limit=-runs=0
failed=()
for target in "${targets[@]}"; do
    say "Fuzzing $target for $seconds s"
    mkdir -p "$folder/faults/$target"
    if QDIST_FUZZ_TARGET=$target TMPDIR=$scratch UBSAN_OPTIONS=print_stacktrace=1 "$folder/tests/fuzz/fuzzer" \
        "$limit" -timeout=30 -malloc_limit_mb=512 -entropic_scale_per_exec_time=1 -print_final_stats=1 \
        -dict="$ROOT/tests/fuzz/words.dict" -artifact_prefix="$folder/faults/$target/" \
        "$folder/corpus/$target" &>"$folder/$target.log"; then
        sed -n "s/^stat::number_of_executed_units: *\(.*\)/$target: no fault in \1 inputs/p" "$folder/$target.log"
    else
        failed+=("$target")
        grep -v '^#[0-9]' "$folder/$target.log" | tail -n 60
    fi
done
((${#failed[@]} == 0)) || die "faults in: ${failed[*]}. Their inputs are in $folder/faults."
