#!/bin/sh
# Runs the tests at the two ends of the supported range. Pythons and compilers come from
# conda-forge. Environments in FOLDER are reused, and PYTEST_ADDOPTS can choose tests.
# Usage: test_versions.sh FOLDER [oldest] [newest]
set -eu
mkdir -p "$1"
environments=$(cd "$1" && pwd)
shift
cd "$(dirname "$0")/.."

fetch_tools() {
    [ -x "$tools/bin/python" ] && return
    if ! command -v micromamba >/dev/null; then
        echo "This needs micromamba on PATH, to fetch other Pythons and compilers." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$tools" --channel conda-forge "$@"
}

set_up() {
    scripts/set_up_environment.sh "$environment" "$tools/bin/python" "$@"
}

for version in "$@"; do (
    environment=$environments/$version
    tools=$environments/$version-tools
    case $version in
    oldest)
        fetch_tools "python=3.10"
        echo "keras==3.12.*" >"$tools/constraints.txt"
        PIP_CONSTRAINT=$tools/constraints.txt set_up "tensorflow-cpu==2.18.*"
        ;;
    newest)
        fetch_tools "python=3.14" "cmake>=4" "gcc>=14" "gxx>=14"
        # What this compiler builds needs its own C++ library, which is newer than the system's.
        mkdir -p "$tools/runtime"
        ln -sf ../lib/libstdc++.so.6 ../lib/libgcc_s.so.1 "$tools/runtime"
        export PATH="$tools/bin:$PATH" CC="$tools/bin/gcc" CXX="$tools/bin/g++"
        export LD_LIBRARY_PATH="$tools/runtime${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        # This compiler does not see the system's MPI, so this is also the trial of Gloo alone.
        set_up tensorflow-cpu --no-mpi
        ;;
    *)
        echo "There is no version \"$version\". Choose oldest or newest." >&2
        exit 2
        ;;
    esac
    scripts/install_redis.sh "$environment"
    scripts/install_minio.sh "$environment"
    PATH="$environment/bin:$PATH" "$environment/bin/python" -m pytest
) done
