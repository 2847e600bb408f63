#!/usr/bin/env bash
# Usage: scripts/lint.sh [--fix] [FILE | FOLDER]...
#
# Runs every linter on the given paths, or on the whole repository. --fix first applies the formatters.
#   C       clang-format, clang-tidy (a header is checked with the sources that include it)
#   shell   ShellCheck
#   Python  ruff; mypy --strict outside tests/
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

fix=false
paths=()
for argument in "$@"; do
    case $argument in
    -h | --help) print_help && exit ;;
    --fix) fix=true ;;
    *)
        [[ -e $argument ]] || die "$argument: no such file or folder"
        paths+=("$(realpath -- "$argument")")
        ;;
    esac
done

require_packages build test python lint
cd "$ROOT"

c_files=() c_sources=() arm_sources=() shell_files=() python_files=() typed_python_files=()
while IFS= read -rd '' file; do
    [[ -f $file ]] || continue
    case $file in
    */level_neon.c) c_files+=("$file") arm_sources+=("$file") ;;
    *.c) c_files+=("$file") c_sources+=("$file") ;;
    *.h) c_files+=("$file") ;;
    *.sh | *.bash | .ci/run) shell_files+=("$file") ;;
    tests/*.py) python_files+=("$file") ;;
    *.py) python_files+=("$file") typed_python_files+=("$file") ;;
    esac
done < <(git ls-files -z --cached --others --exclude-standard -- "${paths[@]}")
((${#c_files[@]} + ${#shell_files[@]} + ${#python_files[@]})) || die 'found no C, shell or Python files to check'

failed=()
# check NAME COMMAND...: goes on after a failure, so that one run shows every finding.
check() {
    say "$1"
    "${@:2}" || failed+=("$1")
}

# clang_tidy [OPTION] FILE...
clang_tidy() {
    local options=()
    if [[ $1 == --* ]]; then options=("$1") && shift; fi
    configure "$BUILD_DIR/lint" -DQDIST_TESTS=ON -DQDIST_PYTHON="$PYTHON"
    # The build's flags are GCC's. Without carets, clang does not count aloud what it hid in system headers.
    # At its default depth the analyzer alone takes ten minutes of a core.
    printf '%s\0' "$@" | xargs -0 -n 1 -P "$(nproc)" clang-tidy --quiet -p "$BUILD_DIR/lint" "${options[@]}" \
        --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics \
        --extra-arg={-Xclang,-analyzer-config,-Xclang,max-nodes=40000}
}

if ((${#python_files[@]})); then
    require_python scripts/lint-requirements.txt
    if $fix; then
        "$PYTHON" -m ruff check --quiet --fix-only "${python_files[@]}"
        "$PYTHON" -m ruff format --quiet "${python_files[@]}"
    fi
    check 'ruff format' "$PYTHON" -m ruff format --quiet --diff "${python_files[@]}"
    check 'ruff check' "$PYTHON" -m ruff check --quiet "${python_files[@]}"
fi
if ((${#typed_python_files[@]})); then
    check mypy "$PYTHON" -m mypy --strict --no-error-summary "${typed_python_files[@]}"
fi
if ((${#shell_files[@]})); then
    check shellcheck shellcheck --external-sources "${shell_files[@]}"
fi
if ((${#c_files[@]})); then
    if $fix; then clang-format -i "${c_files[@]}"; fi
    check clang-format clang-format --dry-run --Werror "${c_files[@]}"
fi
if ((${#c_sources[@]})); then
    check clang-tidy clang_tidy "${c_sources[@]}"
fi
if ((${#arm_sources[@]})); then
    require_packages arm
    check 'clang-tidy for ARM' clang_tidy --extra-arg=--target=aarch64-linux-gnu "${arm_sources[@]}"
fi

((${#failed[@]} == 0)) || die "findings from: ${failed[*]}"
