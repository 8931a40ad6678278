#!/bin/sh
# Installs the wheel, the source distribution and the last commit, each into a new environment
# outside the checkout, and trains the DLRM example there on two ranks. Then trains without a
# compiler, Horovod or a writable home folder.
# Usage: test_install.sh PYTHON
set -eu
python=$("$1" -c "import sys; print(sys.executable)")
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
cd "$work"
unset PYTHONPATH KERAS_SHARDED_EMB_KERNELS

echo "== Building the source distribution, and the wheel from it"
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
cp -r "$checkout/examples" .

echo "== Installing the wheel's dependencies"
"$python" -m venv base
base/bin/pip install --quiet "$(echo dist/*.whl)[serve]"
shared_cache=$(base/bin/python -c "from keras_sharded_emb.cache import *; print(cache_folder())")
mkdir -p "$shared_cache/horovod"
base/bin/pip uninstall --quiet --yes keras_sharded_emb

# Usage: new_environment NAME REQUIREMENT. Hard links save unpacking TensorFlow again.
new_environment() {
    echo "== $1"
    "$python" -m venv --without-pip "$1"
    cp -al base/lib "$1"
    "$1/bin/python" -m pip install --quiet "$2"
    test -f "$1"/lib/python*/site-packages/keras_sharded_emb/py.typed
}

# Usage: train NAME KERNELS RANKS COMMAND...
train() {
    name=$1 kernels=$2 ranks=$3
    shift 3
    "$@" examples/dlrm.py --out "$name/out" >"$name/stdout" 2>"$name/stderr" ||
        { cat "$name/stdout" "$name/stderr"; exit 1; }
    tail -n 1 "$name/stdout" | "$python" -c '
import json, sys
line = sys.stdin.read()
result = json.loads(line[line.index("{"):])  # horovodrun puts the rank first.
print(result)
assert [result["kernels"], str(result["ranks"])] == sys.argv[1:], f"expected {sys.argv[1:]}"
' "$kernels" "$ranks"
}

# Each environment compiles its own kernels from the files it installed. Horovod's wheel is shared.
try_route() (
    new_environment "$1" "$2"
    mkdir "$1/cache"
    ln -s "$shared_cache/horovod" "$1/cache/horovod"
    export KERAS_SHARDED_EMB_CACHE="$work/$1/cache" PATH="$work/$1/bin:$PATH"
    keras-sharded-emb install-horovod
    train "$1" native 2 horovodrun -np 2 --gloo python
)

try_route wheel dist/*.whl
try_route sdist dist/*.tar.gz
try_route git "git+$("$python" -c "import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())" "$checkout")"

new_environment bare dist/*.whl
train bare portable 1 env -i PATH="$work/bare/bin" HOME=/dev/null TMPDIR="$work/bare" python
warnings=$(grep -ciE "warning.*(portable|compiler)" bare/stderr || true)
if [ "$warnings" != 2 ] || [ "$(grep -c "Using the slower portable kernels" bare/stderr)" != 1 ]; then
    cat bare/stderr
    echo "Expected one warning from the kernels and one from Predictor, and got $warnings in all." >&2
    exit 1
fi
echo "== All four installs work"
