#!/bin/sh
# Gives the tests an S3-compatible server: the MinIO on PATH, or else one that only FOLDER/bin has.
# Nothing is installed for the whole machine, and no service is started.
# Usage: install_minio.sh FOLDER
set -eu
folder=$(cd "$1" && pwd)
PATH=$folder/bin:$PATH

minio --version >/dev/null 2>&1 && exit 0
if ! command -v micromamba >/dev/null; then
    echo "The tests of object stores need MinIO's server. Put \`minio\` on PATH, or micromamba," \
        "which fetches it. Without it they are skipped, except in CI." >&2
    exit 0
fi
rm -rf "$folder/minio"
micromamba create --quiet --yes --prefix "$folder/minio" --channel conda-forge minio-server
ln -sf ../minio/bin/minio "$folder/bin/minio"
