"""A real virtual environment with made-up TensorFlow and Horovod, and no package index."""

import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from keras_sharded_emb.cli import installed

# Stands in for horovodrun: counts its launches, then writes the ranks' reports or fails.
LAUNCHER = """
import json, os, pathlib, sys
with open(os.environ["LAUNCHES"], "a") as launches:
    launches.write(".")
if "LAUNCH_ERROR" in os.environ:
    sys.exit(os.environ["LAUNCH_ERROR"])
for rank in range(2):
    pathlib.Path(sys.argv[-1], f"{rank}.json").write_text(json.dumps({"transports": ["Gloo"]}))
"""


def distribution_files(name, version):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return {
        f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{folder}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{folder}/RECORD": "",
    }


def horovod_files(built_for):
    return {
        "horovod/__init__.py": "",
        "horovod/metadata.json": json.dumps({"tensorflow": built_for}),
        "horovod/tensorflow/mpi_lib.so": "",
        "horovod/runner/__init__.py": "",
        "horovod/runner/launch.py": LAUNCHER,
        **distribution_files("horovod", "0.28.1"),
    }


class FakeEnvironment:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.index = folder / "index"
        self.index.mkdir()
        root = folder / "an environment"
        venv.create(root, symlinks=True)
        self.python = root / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(root)}))
        for package in ("keras_sharded_emb", "ml_dtypes", "numpy", "pip", "psutil"):
            real = installed.folder_of(package)
            for path in (real, *real.parent.glob(f"{package}.libs")):
                (self.site / path.name).symlink_to(path)

    def write(self, files):
        for name, text in files.items():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(text)

    def add(self, name, version):
        self.write(distribution_files(name, version))

    def launches(self):
        path = self.folder / "launches"
        return len(path.read_text()) if path.exists() else 0

    def run(self, *arguments, **variables):
        """Runs the command line, and returns its status and all that it printed."""
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "KERAS_SHARDED_EMB_CACHE": str(self.cache),
            "LAUNCHES": str(self.folder / "launches"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.index),
            **variables,
        }
        finished = subprocess.run(
            [self.python, "-m", "keras_sharded_emb", *arguments],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in finished.stderr, finished.stderr
        return finished.returncode, finished.stdout + finished.stderr
