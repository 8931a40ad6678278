"""Times a new key from its step to its first answer, while two ranks publish each second."""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness.environments import REPOSITORY
from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.server.processes import (
    PREDICT,
    ServerProcess,
    empty_store,
    free_port,
    running,
    wait_until,
)

TARGET_SECONDS, WATCH_SECONDS, GIVE_UP_SECONDS = 5.0, 30.0, 20.0


def new_key(step: int, rank: int) -> int:
    return 2**60 + 2 * step + rank


def latest_step(folder: Path) -> tuple[int, float]:
    """The last step that has begun, and when. All processes share the monotonic clock."""
    step, began = (folder / "steps0").read_text().split("\n")[-2].split()
    return int(step), float(began)


def delays(server: ServerProcess, folder: Path, seconds: float) -> list[float]:
    """Follows the newest key at each moment. A key without a row is answered with zeros."""
    end, found, last = time.monotonic() + seconds, [], -1
    waiting: dict[int, float] = {}
    while time.monotonic() < end or waiting:
        step, began = latest_step(folder)
        if time.monotonic() < end and step != last:
            waiting[new_key(step, step % 2)], last = began, step
        if waiting:
            status, answer = server.call(PREDICT, {"inputs": list(waiting)})
            if status != 200:
                raise SystemExit(f"A request failed: {answer}")
            for key, row in zip(list(waiting), answer["outputs"]["row"], strict=True):
                if any(row):
                    found.append(time.monotonic() - waiting.pop(key))
        if waiting and time.monotonic() - min(waiting.values()) > GIVE_UP_SECONDS:
            raise SystemExit(f"A key was not served within {GIVE_UP_SECONDS:g} s.")
        time.sleep(0.05)
    return found


def measure(folder: Path, has_store: bool, seconds: float) -> list[float]:
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        store = [stack.enter_context(empty_store(free_port(), folder))] if has_store else []
        launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", 2]
        command = [*launcher, sys.executable, "-m", "benchmarks.server.freshness_job", folder]
        job = stack.enter_context(running([*command, *store], folder / "job.log", cwd=REPOSITORY))

        def has_exported() -> bool:
            if job.poll() is not None:
                raise SystemExit(f"The training ended:\n{(folder / 'job.log').read_text()}")
            return (folder / "serving").exists()

        wait_until(has_exported, "the first export")
        flags = ["--store", *store] if store else []
        server = stack.enter_context(ServerProcess(folder / "serving", folder / "log", *flags))
        return delays(server, folder, seconds)


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    seconds = max(3.0, WATCH_SECONDS * flags.scale)
    with open_session("server_freshness", flags) as session:
        results, verdicts = {}, []
        for name, has_store in (("from files", False), ("through the store", True)):
            found = results[name] = measure(session.scratch / str(has_store), has_store, seconds)
            median, slow, worst = np.percentile(found, [50, 99, 100])
            print(
                f"{len(found)} new keys, {name}: median {median:.2f} s, 99th percentile "
                f"{slow:.2f} s, longest {worst:.2f} s",
                flush=True,
            )
            claim = f"The longest wait for a new key {name}, over {TARGET_SECONDS:g} s"
            verdicts.append(Verdict(claim, worst / TARGET_SECONDS, at_most=1))
        session.finish(verdicts, results)


if __name__ == "__main__":
    main()
