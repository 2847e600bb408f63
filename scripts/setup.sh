# shellcheck shell=bash
# The set-up that the other scripts share: packages, the Python environment, the build and mpirun's settings.
#
#   QDIST_BUILD_DIR  where to build; build/ by default
#   QDIST_PYTHON     an interpreter that already has the Python packages, in place of build/venv

ROOT=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
BUILD_DIR=$(realpath -m -- "${QDIST_BUILD_DIR:-$ROOT/build}")
PYTHON=${QDIST_PYTHON:-$BUILD_DIR/venv/bin/python}

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# Prints the comment at the top of the running script.
print_help() {
    sed -n '2,/^[^#]/s/^# \?//p' "$0"
}

# shellcheck source=scripts/packages.sh
source "$ROOT/scripts/packages.sh"

# Open MPI refuses by default to run as root, or on more ranks than cores. Other MPIs ignore these variables.
allow_mpirun_anywhere() {
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_rmaps_base_oversubscribe=1                                                          # version 4
    export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe} # version 5
}

# uv unpacks torch several times faster than pip, but does not read pip's configuration: it is told pip's
# index, and pip takes over where that is not enough.
pip_install() {
    local index=${PIP_INDEX_URL:-$("$PYTHON" -m pip config get global.index-url 2>/dev/null)}
    local uv=("$PYTHON" -m uv pip install --quiet --python "$PYTHON")
    [[ -z $index ]] || uv=(env "UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}" "${uv[@]}")
    if "$PYTHON" -m pip install --quiet uv && "${uv[@]}" "$@"; then return; fi
    say 'uv failed; trying pip'
    "$PYTHON" -m pip install --quiet "$@"
}

# require_python REQUIREMENTS_FILE...: leaves $PYTHON with these packages. Paths are relative to the repository.
# Needs the packages of the job `python`.
require_python() (
    [[ -z ${QDIST_PYTHON:-} ]] || return 0
    cd "$ROOT" || return
    local venv=$BUILD_DIR/venv requirements installed
    if ! [[ -d $venv/installed && -x $PYTHON ]]; then
        python3 -m venv --clear "$venv" || die "cannot create the Python environment $venv"
        mkdir "$venv/installed"
    fi
    for requirements in "$@"; do
        installed=$venv/installed/${requirements//\//-}
        cmp -s "$requirements" "$installed" && continue
        say "Installing the Python packages of $requirements"
        pip_install -r "$requirements" </dev/null || die "cannot install $requirements. Set QDIST_PYTHON to an \
interpreter that has those packages."
        cp "$requirements" "$installed"
    done
)

# CMake finds HDF5 by compiling a file in the build folder with h5pcc, which splits paths at spaces. It then
# falls back on a plain search, so that search is given h5pcc's folders.
add_hdf5_to_search_path() {
    local flag
    for flag in $(h5pcc -show 2>/dev/null); do
        case $flag in
        -I*) export CMAKE_INCLUDE_PATH=${CMAKE_INCLUDE_PATH:+$CMAKE_INCLUDE_PATH:}${flag#-I} ;;
        -L*) export CMAKE_LIBRARY_PATH=${CMAKE_LIBRARY_PATH:+$CMAKE_LIBRARY_PATH:}${flag#-L} ;;
        esac
    done
}

# configure FOLDER [CMAKE_OPTION...]
configure() {
    local folder=$1
    shift
    # CMake refuses a cache that was made before the repository was moved or copied.
    if ! grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$ROOT" "$folder/CMakeCache.txt"; then
        rm -f "$folder/CMakeCache.txt"
    fi
    if [[ $folder == *[[:space:]]* ]]; then add_hdf5_to_search_path; fi
    cmake -S "$ROOT" -B "$folder" -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF "$@" >/dev/null ||
        die 'CMake could not configure the build'
}

# build FOLDER [TARGET...]
build() {
    local folder=$1
    shift
    say "Building in $folder"
    cmake --build "$folder" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "${@:-all}" >&2 ||
        die 'the build failed'
}
