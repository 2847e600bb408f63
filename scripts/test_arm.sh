#!/usr/bin/env bash
# Usage: scripts/test_arm.sh [CTEST_ARGUMENT...]
#
# Cross-compiles the kernels and schemes for 64-bit ARM, and runs their unit tests under QEMU.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname -- "$(realpath -- "$0")")/setup.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    print_help
    exit
fi

require_packages build arm
cmake -S "$ROOT/tests/arm" -B "$BUILD_DIR/arm" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_EXE_LINKER_FLAGS=-static -DCMAKE_C_FLAGS_RELWITHDEBINFO=-O2 \
    -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DCMAKE_RULE_MESSAGES=OFF -DQDIST_WERROR=ON >/dev/null
build "$BUILD_DIR/arm"
cd "$BUILD_DIR/arm"
exec ctest --parallel 2 --output-on-failure --no-tests=error "$@"
