"""Runs the self-checks in processes of their own, where a crash or a hang can be reported."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_sharded_emb.cli.errors import CommandError
from keras_sharded_emb.cli.findings import Finding
from keras_sharded_emb.cli.processes import excerpt, started

TIME_LIMIT_SECONDS = 900  # The first run may also compile the native kernels.


def run_trial(
    name: str, ranks: int, arguments: Sequence[str] = (), seconds: float = TIME_LIMIT_SECONDS
) -> list[dict[str, Any]]:
    """Runs one check of `self_check`, and returns each rank's report."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "keras_sharded_emb.cli.self_check", name, folder]
        command += arguments
        if ranks > 1:
            launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks)]
            command = [*launcher, "--start-timeout", str(TIME_LIMIT_SECONDS), *command]
        # The checks stay on the processor, since there may be fewer GPUs than ranks.
        devices = {} if name == "environment" else {"CUDA_VISIBLE_DEVICES": "-1"}
        if devices and os.environ.get("KERAS_SHARDED_EMB_KERNELS") == "cuda":
            devices["KERAS_SHARDED_EMB_KERNELS"] = ""
        with started(command, {**os.environ, **devices, "TF_CPP_MIN_LOG_LEVEL": "3"}) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            except subprocess.TimeoutExpired:
                raise CommandError(f"It did not end in {seconds:g} s.") from None
        reports = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    if process.returncode != 0 or len(reports) != ranks:
        raise CommandError(f"It ended with status {process.returncode}:\n{excerpt(output)}")
    return reports


def saving_finding(path: str, error: str | None) -> Finding:
    if error is None:
        return Finding("Path", f"{path} took a save and gave it back")
    cure = "Use a folder or a bucket where every rank may write, read and delete the same files."
    return Finding("Path", f"{path}: {error}", "problem", cure)
