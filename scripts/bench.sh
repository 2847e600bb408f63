#!/usr/bin/env bash
# Installs what is missing, builds qdist and runs the benchmark. `scripts/bench.sh --help` lists its options.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

require_packages build test python
require_python scripts/bench/requirements.txt
configure "$BUILD_DIR" -DQDIST_TESTS=ON -DQDIST_PYTHON="$PYTHON"
build "$BUILD_DIR" qdist floor lookup peak_memory slow_calls qdist_probe

allow_mpirun_anywhere
PYTHONPATH=$ROOT/scripts${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m bench --build-dir "$BUILD_DIR" "$@"
