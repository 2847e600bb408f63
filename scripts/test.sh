#!/usr/bin/env bash
# Usage: scripts/test.sh [CTEST_ARGUMENT...]
#
# Installs what is missing, builds qdist and runs all tests. Arguments go to ctest:
#   scripts/test.sh -L unit        one suite: unit, runs, interop, families or cluster
#   scripts/test.sh -R kernels -V  the tests whose names match, with their output
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    print_help
    exit
fi

require_packages build test python
require_python tests/requirements.txt
find_llama_cpp
configure "$BUILD_DIR" -DQDIST_TESTS=ON -DQDIST_PYTHON="$PYTHON"
build "$BUILD_DIR"

allow_mpirun_anywhere
cd "$BUILD_DIR"
exec ctest --parallel 2 --output-on-failure --no-tests=error "$@" </dev/null
