#!/bin/sh
# Gives the tests a Redis or Valkey server: one on PATH, or else one that only FOLDER/bin has.
# Nothing is installed for the whole machine, and no service is started.
# Usage: install_redis.sh FOLDER
set -eu
folder=$(cd "$1" && pwd)
PATH=$folder/bin:$PATH
home=$folder/redis

works() {
    redis-server --version >/dev/null 2>&1 || valkey-server --version >/dev/null 2>&1
}

from_conda_forge() {
    command -v micromamba >/dev/null &&
        micromamba create --quiet --yes --prefix "$home" --channel conda-forge redis-server &&
        ln -sf ../redis/bin/redis-server "$folder/bin/redis-server"
}

# Unpacks the package that holds the program, and the libraries that this machine lacks. With
# package lists of its own, apt needs no root.
from_debian() (
    command -v apt-get >/dev/null || exit 1
    mkdir -p "$home/lists/partial" "$home/cache/archives/partial" && cd "$home" || exit 1
    set -- -qq -o "Dir::State::Lists=$home/lists" -o "Dir::Cache=$home/cache" -o Debug::NoLocking=1
    apt-get "$@" update || exit 1
    missing=$(apt-get "$@" --simulate --no-install-recommends install redis-tools |
        awk '$1 == "Inst" { print $2 }')
    apt-get "$@" download redis-tools $missing || exit 1
    for package in ./*.deb; do dpkg-deb --extract "$package" . || exit 1; done
    rm -rf ./*.deb lists cache
    # It is one program, which acts by the name that it is called under.
    ln -sf redis-check-rdb usr/bin/redis-server
    libraries=$(printf '%s:' "$home"/usr/lib/*-linux-*)$home/usr/lib
    rm -f "$folder/bin/redis-server"
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
        "$libraries" "$home/usr/bin/redis-server" >"$folder/bin/redis-server"
    chmod +x "$folder/bin/redis-server"
)

works && exit 0
for source in from_conda_forge from_debian; do
    rm -rf "$home"
    $source && works && exit 0
done
echo "The tests need redis-server or valkey-server, and neither micromamba nor apt could fetch" \
    "one. Install either program, and put it on PATH." >&2
exit 1
