"""Python environments for the peers, which cannot share one with this project's TensorFlow."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PACKAGE = "keras_sharded_emb"

# Each inner list is one `pip install`.
_INSTALLS = {
    "torch": [
        ["torch==2.14.1", "fbgemm-gpu-cpu==1.9.0", "numpy"],
        # TorchRec's own requirements would replace FBGEMM's CPU build with the CUDA one.
        ["--no-deps", "torchrec==1.9.2"],
        ["torch==2.14.1", "tensordict", "torchmetrics", "tqdm", "pyre-extensions", "iopath"],
    ],
    "faiss": [["faiss-cpu==1.16.1", "numpy"]],
    "rocksdb": [["rocksdict==0.3.29", "numpy"]],
    "tfra": [
        [
            "tensorflow-recommenders-addons==0.8.1",
            "tensorflow==2.16.2",
            "tf-keras<2.17",
            "setuptools<80",
        ],
    ],
}


def version_of_peer(package: str) -> str:
    """Returns the version of `package` that the peers' environments install."""
    words = (word for installs in _INSTALLS.values() for install in installs for word in install)
    return next(word.partition("==")[2] for word in words if word.startswith(f"{package}=="))


def python_for(environment: str) -> Path:
    """The interpreter of "project" or of a peer, whose environment is installed on first use."""
    if environment == "project":
        return Path(sys.executable)
    folder = REPOSITORY / "build" / "peers" / environment
    python = folder / "bin" / "python"
    stamp, installs = folder / "installed.json", json.dumps(_INSTALLS[environment])
    if stamp.exists() and stamp.read_text() == installs:
        return python

    print(f"Installing the {environment} peers in {folder}; this takes a few minutes, once.")
    shutil.rmtree(folder, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "venv", str(folder)], check=True)
    for arguments in _INSTALLS[environment]:
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, *arguments], check=True)
    stamp.write_text(installs)
    return python


def extract_package(commit: str, folder: Path) -> None:
    """Writes the package as it was at `commit` into `folder`."""
    command = ["git", "archive", "--format=tar", commit, PACKAGE]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f"git could not archive {commit}: {archive.stderr.decode().strip()}\n"
            "Give --against a commit that this clone has."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
