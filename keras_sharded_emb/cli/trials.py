"""Runs the self-checks in processes of their own, where a crash or a hang can be reported."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from keras_sharded_emb.cli.errors import CommandError
from keras_sharded_emb.cli.processes import excerpt, started

_TIME_LIMIT_SECONDS = 900  # The first run may also compile the native kernels.


def run_trial(name: str, ranks: int) -> list[dict[str, Any]]:
    """Runs one check of `self_check`, and returns each rank's report."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "keras_sharded_emb.cli.self_check", name, folder]
        if ranks > 1:
            launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", str(ranks)]
            command = [*launcher, "--start-timeout", str(_TIME_LIMIT_SECONDS), *command]
        # The checks stay on the processor, since there may be fewer GPUs than ranks.
        devices = {} if name == "environment" else {"CUDA_VISIBLE_DEVICES": "-1"}
        with started(command, {**os.environ, **devices, "TF_CPP_MIN_LOG_LEVEL": "3"}) as process:
            try:
                output = process.communicate(timeout=_TIME_LIMIT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                raise CommandError(f"It did not end in {_TIME_LIMIT_SECONDS} s.") from None
        reports = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))]
    if process.returncode != 0 or len(reports) != ranks:
        raise CommandError(f"It ended with status {process.returncode}:\n{excerpt(output)}")
    return reports
