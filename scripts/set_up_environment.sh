#!/bin/sh
# Creates or updates a development environment: the dependencies, this checkout and Horovod.
# Usage: set_up_environment.sh FOLDER PYTHON TENSORFLOW [install-horovod options]
set -eu
folder=$1 python=$2 tensorflow=$3
shift 3
checkout=$(cd "$(dirname "$0")/.." && pwd)

if ! "$folder/bin/python" -m pip --version >/dev/null 2>&1; then
    "$python" -m venv "$folder"
fi
python=$folder/bin/python

# pip does not know that tensorflow-cpu provides tensorflow, and would install both. So the
# requirements are installed by themselves, with the chosen TensorFlow in its place.
"$python" - "$checkout/setup.cfg" "$tensorflow" >"$folder/requirements.txt" <<'PYTHON'
import configparser
import re
import sys

settings = configparser.ConfigParser()
settings.read(sys.argv[1])
chosen = sys.argv[2]
comma = "," if re.search("[<=>]", chosen) else ""
print(settings["options"]["install_requires"].replace("tensorflow", chosen + comma))
for extra in ("cloud", "serve", "store", "dev"):
    print(settings["options.extras_require"][extra])
PYTHON
"$python" -m pip install --requirement "$folder/requirements.txt"
"$python" -m pip install --no-deps --editable "$checkout"

# The tests' gRPC client, whose requirements would replace the chosen TensorFlow. Its generated
# code needs a protobuf at least as new as its own release's, so it must not be ahead of TensorFlow.
newest=$("$python" -m pip list --format freeze |
    sed -nE 's/^tensorflow([-_]cpu)?==([0-9]+\.[0-9]+).*/\2.99/p' | head -n 1)
"$python" -m pip install --no-deps "tensorflow-serving-api<=${newest:-99}"

# TensorFlow imports far more slowly without bytecode, which PYTHONDONTWRITEBYTECODE would keep
# Python from ever writing. Some packages ship files that are not meant to compile.
"$python" -m compileall -qq -j 0 "$folder/lib" "$checkout/keras_sharded_emb" || true

"$python" -m keras_sharded_emb install-horovod "$@"
