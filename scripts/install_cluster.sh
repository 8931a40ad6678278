#!/bin/sh
# Gives tests/cluster its programs, under FOLDER/cluster, where FOLDER is a virtual environment:
# Slurm, munge and OpenSSH from Debian's packages, and Ray from PyPI. The packages are only
# unpacked, so no user is added and no service starts. FOLDER's own packages stay as they are.
# Usage: install_cluster.sh FOLDER
set -eu
folder=$(cd "$1" && pwd)
home=$folder/cluster
mkdir -p "$home"

# Slurm is Debian's, since srun and Open MPI must agree on PMIx.
unpack_from_debian() (
    if ! command -v apt-get >/dev/null; then
        echo "The cluster tests take Slurm from Debian's packages, and there is no apt-get here." \
            "Run them on Debian or Ubuntu." >&2
        exit 1
    fi
    wanted="slurmctld slurmd slurm-client munge openssh-server openssh-client"
    rm -rf "$home/debian"
    mkdir -p "$home/debian/lists/partial" "$home/debian/cache/archives/partial"
    cd "$home/debian"
    set -- -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" -o Debug::NoLocking=1
    apt-get "$@" update
    # The wanted packages even if they are installed, and whatever they need that is not.
    apt-get "$@" --simulate --no-install-recommends install $wanted >lists/plan
    apt-get "$@" download $wanted slurm-wlm-basic-plugins \
        $(awk '$1 == "Inst" { print $2 }' lists/plan)
    for package in ./*.deb; do dpkg-deb --extract "$package" .; done
    rm -rf ./*.deb lists cache
    touch .ready
)

# An environment that sees FOLDER's packages behind its own.
install_ray() {
    site='import sysconfig; path = sysconfig.get_path("purelib")'
    "$folder/bin/python" -m venv --clear --without-pip "$home/python"
    "$folder/bin/python" -c "$site; print(f'import site; site.addsitedir({path!a})')" \
        >"$("$home/python/bin/python" -c "$site; print(path)")/base.pth"
    "$folder/bin/python" -m pip list --format freeze --exclude-editable >"$home/python/kept.txt"
    "$home/python/bin/python" -m pip install --quiet --constraint "$home/python/kept.txt" ray
    touch "$home/python/.ready"
}

[ -e "$home/debian/.ready" ] || unpack_from_debian
[ -e "$home/python/.ready" ] || install_ray
