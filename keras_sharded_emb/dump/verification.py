"""Checks a dump's files against its manifest."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from keras_sharded_emb.dump import manifest as spec
from keras_sharded_emb.dump.arrays import spans
from keras_sharded_emb.dump.checksums import crc32
from keras_sharded_emb.dump.errors import DumpError
from keras_sharded_emb.dump.files import open_regular
from keras_sharded_emb.dump.manifest import File, Manifest

Progress = Callable[[int], None]

# Large enough to keep a disk busy, and small enough to stay in the processor's cache.
READ_BYTES = 4 << 20
THREADS = 2
CURE = "Copy it again, or use an earlier save."


def check_file(folder: Path, file: File) -> None:
    """The quick check: the file exists, and has the right size and header."""
    path = folder / file.name
    with open_regular(path) as stream:
        size, expected = os.fstat(stream.fileno()).st_size, spec.HEADER_BYTES + file.data_bytes
        if size != expected:
            problem = "is cut short" if size < expected else "is too long"
            raise DumpError(f"{path} {problem}: it has {size:,} bytes of {expected:,}. {CURE}")
        if stream.read(len(file.header)) != file.header:
            raise DumpError(f"{path} has a header that differs from the manifest. {CURE}")


def find_problems(
    folder: Path,
    manifest: Manifest,
    files: Iterable[File] | None = None,
    *,
    part: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> list[str]:
    """Reads `files`, by default all, and returns one message for each that is damaged.

    With `part=(rank, size)`, reads only that rank's part of the blocks.
    """
    problems: dict[str, str] = {}
    limits = {
        piece.keys.name: table.input_dim
        for table in (*manifest.tables.values(), *manifest.candidates.values())
        for group in (table.pieces, *table.increments)
        for piece in group
        if piece.keys
    }
    blocks = []
    for file in manifest.files() if files is None else files:
        try:
            check_file(folder, file)
            blocks += [(file, block) for block in range(len(file.crc32))]
        except DumpError as error:
            problems[file.name] = str(error)

    def check(task: tuple[File, int]) -> int:
        file, block = task
        start = block * spec.BLOCK_BYTES
        stop = min(start + spec.BLOCK_BYTES, file.data_bytes)
        path = folder / file.name
        if _crc32(path, start, stop) != file.crc32[block]:
            problems[file.name] = (
                f"{path} fails its checksum: it was altered, or is from another save. {CURE}"
            )
        elif file.name in limits and not _in_order(folder, file, start, stop, limits[file.name]):
            problems.setdefault(file.name, f"{path} has keys out of order or range. {CURE}")
        return stop - start

    pool = ThreadPoolExecutor(THREADS)
    try:
        for count in pool.map(check, blocks[part[0] :: part[1]]):
            if progress:
                progress(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return [problems[name] for name in sorted(problems)]


def verify(*arguments: Any, **options: Any) -> None:
    """As `find_problems`, but raises DumpError."""
    problems = find_problems(*arguments, **options)
    if problems:
        more = f" {len(problems) - 1} more files are damaged." if len(problems) > 1 else ""
        raise DumpError(problems[0] + more)


def _crc32(path: Path, start: int, stop: int) -> int:
    buffer = memoryview(bytearray(min(READ_BYTES, stop - start)))
    value = 0
    with open_regular(path) as stream:
        stream.seek(spec.HEADER_BYTES + start)
        while start < stop and (count := os.readv(stream.fileno(), [buffer[: stop - start]])):
            value = crc32(buffer[:count], value)
            start += count
    return value


def _in_order(folder: Path, file: File, start: int, stop: int, limit: int | None) -> bool:
    array = file.array(folder)
    for first, last in spans((stop - start) // 8, 8):
        # One key more than the span, to compare across its edge.
        keys = array.window(max(start // 8 + first - 1, 0), start // 8 + last)
        if np.any(keys[1:] <= keys[:-1]):
            return False
        if limit is not None and (keys[0] < 0 or keys[-1] >= limit):
            return False
    return True
