# shellcheck shell=bash
# System dependencies: what each job needs, how to tell that it is there, and which Debian packages give it.
# Sourced by setup.sh. The probes test capabilities, so libraries from cluster modules count and need no root.

# One row a dependency:  job | Debian packages | probe and its arguments
DEPENDENCIES=(
    'build  | gcc libc6-dev         | has_compiler'
    'build  | make                  | has_command make'
    'build  | cmake                 | has_command cmake'
    'build  | pkg-config            | has_command pkg-config'
    'build  | libopenmpi-dev        | has_mpi_headers'
    'build  | openmpi-bin           | has_command mpirun'
    'build  | libhdf5-openmpi-dev   | has_parallel_hdf5'
    'build  | zlib1g-dev            | has_library zlib zlib.h'
    'build  | libarchive-dev        | has_library libarchive archive.h'
    'build  | libjson-c-dev         | has_library json-c json-c/json.h'
    'build  | libdeflate-dev        | has_library libdeflate libdeflate.h'
    'build  | libisal-dev           | has_library libisal isa-l/igzip_lib.h'
    'build  | libyaml-dev           | has_library yaml-0.1 yaml.h'
    'build  | libpcre2-dev          | has_library libpcre2-8 pcre2posix.h'
    'build  | libutf8proc-dev       | has_library libutf8proc utf8proc.h'
    'build  | libxxhash-dev         | has_library libxxhash xxhash.h'
    'build  | libopenblas-serial-dev | has_library openblas openblas_config.h'
    'build  | liblapacke-dev        | has_library lapacke lapacke.h'
    'test   | libcunit1-dev         | has_library cunit CUnit/CUnit.h'
    'test   | libsimde-dev          | has_library simde simde/simde-common.h'
    'test   | hdf5-tools            | has_command h5dump'
    'cluster | iproute2             | has_command ip'
    'cluster | munge                | has_command munged'
    'cluster | slurmctld            | has_command slurmctld'
    'cluster | slurmd               | has_command slurmd'
    'cluster | slurm-client         | has_command sbatch'
    'test   | file dpkg-dev         | has_debian_packer'
    'test   | man-db                | has_command man'
    'test   | chromium              | has_command chromium'
    'arm    | gcc-aarch64-linux-gnu libc6-dev-arm64-cross | has_command aarch64-linux-gnu-gcc'
    'arm    | qemu-user             | has_command qemu-aarch64'
    'python | python3 python3-venv  | has_python_venv'
    'lint   | git                   | has_command git'
    'lint   | clang-format          | has_command clang-format'
    'lint   | clang-tidy            | has_command clang-tidy'
    'lint   | shellcheck            | has_command shellcheck'
    'fuzz   | clang libclang-rt-dev | has_libfuzzer'
    'fuzz   | llvm                  | has_command llvm-symbolizer'
)

has_command() {
    command -v "$1"
}

has_compiler() {
    local program status=0
    program=$(mktemp)
    # shellcheck disable=SC2086 # CC may hold a launcher or flags
    printf '#include <stdio.h>\nint main(void) { return 0; }\n' | ${CC:-cc} -x c - -o "$program" || status=1
    rm -f "$program"
    return "$status"
}

# has_library PKG_CONFIG_NAME HEADER
has_library() {
    # Some module systems set only CMAKE_PREFIX_PATH, which CMake searches for .pc files too.
    local prefixes prefix search=${PKG_CONFIG_PATH:-}
    IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
    for prefix in "${prefixes[@]}"; do
        search+=":$prefix/lib/pkgconfig:$prefix/lib64/pkgconfig"
    done
    # shellcheck disable=SC2086 # CC may hold a launcher or flags
    PKG_CONFIG_PATH=$search pkg-config --exists "$1" || ${CC:-cc} -E -x c - <<<"#include <$2>"
}

has_mpi_headers() {
    mpicc -E -x c - <<<'#include <mpi.h>' || has_library mpi mpi.h
}

has_parallel_hdf5() {
    has_command h5pcc || pkg-config --exists hdf5-openmpi || [[ $(h5cc -showconfig) == *'Parallel HDF5: yes'* ]]
}

# Only Debian's family builds a .deb.
has_debian_packer() {
    ! has_command dpkg || { has_command file && has_command dpkg-shlibdeps; }
}

has_libfuzzer() {
    clang -fsanitize=fuzzer,address,undefined -x c - -o /dev/null <<<'int LLVMFuzzerTestOneInput() { return 0; }'
}

has_python_venv() {
    [[ -n ${QDIST_PYTHON:-} ]] || python3 -c 'import ensurepip, venv'
}

# missing_packages JOB...: prints, one a line, the packages that these jobs still need.
missing_packages() {
    local row job packages probe
    for row in "${DEPENDENCIES[@]}"; do
        IFS='|' read -r job packages probe <<<"$row"
        [[ " $* " == *" ${job// /} "* ]] || continue
        # shellcheck disable=SC2086 # both fields are lists of words
        $probe &>/dev/null </dev/null || printf '%s\n' $packages
    done
}

apt_install() {
    local apt_get=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
    has_command apt-get >/dev/null || return 1
    if ((EUID != 0)); then
        has_command sudo >/dev/null && sudo true || return 1
        apt_get=(sudo "${apt_get[@]}")
    fi
    # Old lists name files that the mirror has dropped. One dead source fails the update, but not the install.
    "${apt_get[@]}" update </dev/null || say 'Some package lists were not updated; trying with those there are'
    "${apt_get[@]}" install -y --no-install-recommends "$@" </dev/null >/dev/null
}

# Leaves QDIST_LLAMA_CPP at a folder with llama.cpp's programs, if there is one or micromamba can make one.
find_llama_cpp() {
    [[ -z ${QDIST_LLAMA_CPP:-} ]] && ! has_command llama-debug >/dev/null || return 0
    export QDIST_LLAMA_CPP=$BUILD_DIR/llama.cpp/bin
    if [[ -d $QDIST_LLAMA_CPP ]] || ! has_command micromamba >/dev/null; then return; fi
    say "Installing conda-forge's llama.cpp"
    micromamba create --yes --quiet --prefix "$BUILD_DIR/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*' </dev/null >&2
}

# require_packages JOB...: installs what these jobs lack, or exits saying what to install.
require_packages() {
    local missing
    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]})) || return 0

    say "Installing ${missing[*]}"
    apt_install "${missing[@]}" || die "cannot install the missing packages. On Debian or Ubuntu, run as root:
    apt-get update && apt-get install ${missing[*]}
Elsewhere, install their equivalents or load the modules that provide them. Then run this again."

    mapfile -t missing < <(missing_packages "$@")
    ((${#missing[@]} == 0)) || die "installed but not usable: ${missing[*]}. Check CC and PATH."
}
