#!/bin/sh
# Installs Debian's Open MPI and iproute2 where they are missing. Horovod links against the one,
# and the tests make their hosts with the other. Neither package brings a service.
set -eu

if [ "$(id -u)" != 0 ]; then
    echo "The cluster tests make network namespaces, which needs root. Run them as root, best in" \
        "a virtual machine or a privileged container." >&2
    exit 1
fi
missing=
command -v ip >/dev/null || missing=iproute2
if ! { command -v mpirun && echo '#include <mpi.h>' | mpicxx -E -x c++ -; } >/dev/null 2>&1; then
    missing="$missing openmpi-bin libopenmpi-dev"
fi
[ -n "$missing" ] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "The cluster tests need these Debian packages, and there is no apt-get: $missing." \
        "Run them on Debian or Ubuntu." >&2
    exit 1
fi
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
