"""A full save of a table on disk against a plain write of its bytes, then an export and a restore.

    python -m benchmarks.storage.saving --gigabytes 30 --folder /on/the/disk/to/measure

Training writes every row in a scattered order, and then half of them again. The page cache holds
neither the table's file nor a save that is restored. It needs Linux, and room for three times the
table. It also runs under horovodrun.
"""

import argparse
import gc
import os
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks.checkpoint import mebibytes, read_plainly, write_plainly
from benchmarks.daily import on_slowest_rank, timed
from benchmarks.harness.session import Verdict
from benchmarks.storage.fitting import SCATTERING_PRIME, model_of, report
from benchmarks.storage.size import in_all
from keras_sharded_emb.format.dump.reader import Dump

BATCH = 2048
BAG = 20
# The table is this many times its cache.
TABLE_OVER_CACHE = 15
CHECKED_ROWS = 20_000
MOST_WARMED_BYTES = 4 << 30


class Timing(NamedTuple):
    """An operation's seconds, those of its floor, and the most memory that a rank added."""

    seconds: float
    plain_seconds: float
    mebibytes: float

    def verdict(self, what: str, floor: str, at_most: float | None = None) -> Verdict:
        claim = (
            f"{what} ({self.seconds:.2f} s, {self.mebibytes:.0f} MiB more on a rank) over a plain "
            f"{floor} of its bytes ({self.plain_seconds:.2f} s)"
        )
        return Verdict(claim, self.seconds / self.plain_seconds, at_most=at_most)


class Trial:
    """One trained table on disk, with the paths that it is saved to."""

    def __init__(self, kind: str, options: argparse.Namespace) -> None:
        self._kind = kind
        self._repeats = options.repeats
        self._folder = options.folder / "disk-saving"
        self._plain = self._folder / f"plain-{kse.rank()}"
        self._saved = self._folder / "saved"
        size = int(options.gigabytes * 1e9)
        self._warmed_bytes = min(size * 5 // 4, MOST_WARMED_BYTES) // kse.size()
        # A row has Adagrad's state beside it.
        self._rows = size // (8 * options.width)
        disk = kse.Disk(self._folder, size // TABLE_OVER_CACHE // kse.size())
        common: dict[str, Any] = {"combiner": "sum", "disk": disk, "name": "items"}
        self._layer: Any
        if kind == "fixed":
            self._layer = kse.ShardedEmbedding(self._rows, options.width, **common)
        else:
            self._layer = kse.DynamicEmbedding(options.width, **common)
        self._model = model_of(self._layer, BAG, keras.optimizers.Adagrad(0.05))
        self._model.fit(self._batches(), verbose=0)
        self._sample = self._ids(np.random.default_rng(0).integers(self._rows, size=CHECKED_ROWS))
        # These reads go to each row's place in the file, and not through a save's way of reading.
        self._expected = self._layer.read_rows(self._sample)

    def run(self) -> list[Verdict]:
        """Times the three operations, and checks each one's rows."""
        export = self._folder / "export"
        exporting = self._time_writing(partial(kse.export, self._model), export, export / "shards")
        self._remove(export)
        saving = self._time_writing(partial(kse.save, self._model), self._saved, self._saved)
        restoring = self._time_restoring()
        self._remove(self._saved)
        self._plain.unlink()
        return [
            saving.verdict(f"A save of a {self._kind} table", "write", at_most=2),
            exporting.verdict("Its export", "write"),
            restoring.verdict("Its restore", "read"),
        ]

    def _ids(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the ids of some rows. Neighbouring numbers have ids that are far apart."""
        scattered = numbers * SCATTERING_PRIME % self._rows
        return scattered if self._kind == "fixed" else scattered * SCATTERING_PRIME

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields this rank's batches: every row once, and then half as many at random."""
        random = np.random.default_rng(kse.rank())
        batch = BATCH // kse.size()
        for start in range(kse.rank() * batch * BAG, self._rows * 3 // 2, BATCH * BAG):
            numbers = np.arange(start, start + batch * BAG) % self._rows
            if start >= self._rows:
                numbers = random.integers(self._rows, size=batch * BAG)
            yield self._ids(numbers).reshape(batch, BAG), random.random((batch, 1), np.float32)

    def _time_writing(self, write: Callable[[Path], object], path: Path, dump: Path) -> Timing:
        """Times `write(path)` in turns with a plain write, and checks the `dump` that it makes."""
        runs = []
        for _ in range(self._repeats):
            # Neither side pays for deleting its earlier files.
            self._remove(path)
            self._plain.unlink(missing_ok=True)
            seconds, memory = self._measure(partial(write, path))
            size = self._check(dump) // kse.size()
            plain_seconds, _ = self._measure(partial(write_plainly, self._plain, size))
            runs.append(Timing(seconds, plain_seconds, memory))
        return _summary(runs)

    def _time_restoring(self) -> Timing:
        """Times a restore in turns with a plain read, and checks the table's rows."""
        runs = []
        for _ in range(self._repeats):
            self._layer.write_rows(self._sample, np.zeros_like(self._expected))
            seconds, memory = self._measure(partial(kse.restore, self._model, self._saved))
            np.testing.assert_array_equal(self._layer.read_rows(self._sample), self._expected)
            plain_seconds, _ = self._measure(partial(read_plainly, self._plain))
            runs.append(Timing(seconds, plain_seconds, memory))
        return _summary(runs)

    def _check(self, path: Path) -> int:
        """Checks a dump's number of rows and a sample of their values, and returns its bytes."""
        dump = Dump(path, streaming=True)
        table = dump.tables["items"]
        np.testing.assert_equal(table.count_stored_rows(), self._rows)
        np.testing.assert_array_equal(table.read(self._sample), self._expected)
        return dump.manifest.total_bytes

    def _measure(self, work: Callable[[], object]) -> tuple[float, float]:
        """Returns the slowest rank's seconds, and the most MiB that a rank added."""
        self._drop_page_cache()
        self._warm_free_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before = mebibytes("VmRSS")
        seconds = timed(work)
        return seconds, on_slowest_rank(mebibytes("VmHWM") - before)

    def _warm_free_memory(self) -> None:
        """Uses and frees some memory, so that both sides of a ratio start alike.

        A virtual machine gives idle memory back to its host, and filling that takes several times
        as long. Otherwise the side that runs second would gain from the first.
        """
        np.ones(self._warmed_bytes, np.uint8)

    def _drop_page_cache(self) -> None:
        in_all(0)
        os.sync()
        if kse.rank() == 0:
            for path in filter(Path.is_file, self._folder.rglob("*")):
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        in_all(0)

    def _remove(self, path: Path) -> None:
        in_all(0)
        if kse.rank() == 0 and path.exists():
            shutil.rmtree(path)


def _summary(runs: list[Timing]) -> Timing:
    seconds, plain_seconds, memory = zip(*runs, strict=True)
    return Timing(statistics.median(seconds), statistics.median(plain_seconds), max(memory))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=30, help="of rows and state")
    parser.add_argument("--width", type=int, default=128)
    kinds = ("fixed", "dynamic")
    parser.add_argument("--tables", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path())
    options = parser.parse_args()
    kse.init()
    verdicts = []
    for kind in options.tables:
        verdicts += Trial(kind, options).run()
        # The table's file goes with its model.
        gc.collect()
    in_all(0)
    if kse.rank() == 0:
        shutil.rmtree(options.folder / "disk-saving")
    return report(verdicts)


if __name__ == "__main__":
    sys.exit(main())
