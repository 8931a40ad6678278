"""Shows how far long work has come, on standard error."""

import sys
import time

QUIET_SECONDS = 2.0
TERMINAL_SECONDS = 0.2
LOG_SECONDS = 10.0


class ProgressLine:
    """Silent for short work. A terminal gets one changing line, and a log an occasional one."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._total = self._done = 0
        self._due = time.monotonic() + QUIET_SECONDS
        self._terminal = sys.stderr.isatty()
        self._shown = False

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def start(self, total: int) -> "ProgressLine":
        self._total, self._done = total, 0
        return self

    def __call__(self, count: int) -> None:
        self._done += count
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (TERMINAL_SECONDS if self._terminal else LOG_SECONDS)
        line = f"{self._label}: {self._done / max(self._total, 1):.0%}"
        print(f"\r{line}" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
        self._shown = True
