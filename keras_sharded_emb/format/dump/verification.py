"""Checks a dump's files against its manifest."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_sharded_emb import background
from keras_sharded_emb.format.dump import manifest as spec
from keras_sharded_emb.format.dump.checksums import crc32
from keras_sharded_emb.format.dump.errors import DumpError
from keras_sharded_emb.format.dump.manifest import File, Manifest
from keras_sharded_emb.format.dump.paths import CURE, SavePath, as_save_path
from keras_sharded_emb.format.objects.errors import ObjectStoreError
from keras_sharded_emb.format.objects.requests import attempt

# Is told each number of bytes that has been done.
Progress = Callable[[int], None]
# Is told the bytes that there are to do, and returns the `Progress` for them.
StartProgress = Callable[[int], Progress]

# Large enough to keep a disk busy, and small enough to stay in the processor's cache.
READ_BYTES = 4 << 20
THREADS = 2
MOST_BATCHED_FILES = 32


class Verdict(NamedTuple):
    """A message for each damaged file, and notes on what could not be checked."""

    problems: list[str]
    notes: list[str]


def no_progress(total_bytes: int) -> Progress:
    """The `StartProgress` that shows nothing."""
    return lambda done_bytes: None


def find_problems(
    folder: SavePath | Path,
    manifest: Manifest,
    files: Iterable[File] | None = None,
    *,
    part: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> list[str]:
    """Reads `files`, by default all, and returns one message for each that is damaged.

    With `part=(rank, size)`, reads only that rank's part of the blocks.
    """
    save = as_save_path(folder)
    problems: dict[str, str] = {}
    # For each file of keys, the number of rows that they must stay below, if any.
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
            save.check_file(file)
            blocks += [(file, block) for block in range(len(file.crc32))]
        except DumpError as error:
            problems[file.name] = str(error)

    def check(file: File, block: int) -> int:
        """Notes any problem in one block of a file, and returns the block's bytes."""
        path = save / file.name
        start, stop = _block_span(file, block)
        has_keys = file.name in limits
        # A block's first key is compared with the one before the block.
        keys = _key_before(path, start) if has_keys and block else np.zeros(0, np.int64)
        checksum = 0
        is_in_order = True
        for data in path.read_range(start, stop, READ_BYTES):
            checksum = crc32(data, checksum)
            if has_keys:
                keys = np.concatenate([keys[-1:], np.frombuffer(data, "<i8", len(data) // 8)])
                is_in_order &= _in_order(keys, limits[file.name])
        if checksum != file.crc32[block]:
            problems[file.name] = (
                f"{path} fails its checksum: it was altered, or is from another save. {CURE}"
            )
        elif not is_in_order:
            problems.setdefault(file.name, f"{path} has keys out of order or range. {CURE}")
        return stop - start

    def check_all(batch: list[tuple[File, int]]) -> int:
        return sum(check(file, block) for file, block in batch)

    rank, size = part
    with background.Pool(THREADS, "verification") as pool:
        tasks = [pool.submit(attempt, check_all, batch) for batch in _batches(blocks[rank::size])]
        for task in tasks:
            # `attempt` gives a function, which redoes the check here if a request needs a retry.
            finish = task.result()
            count = finish()
            if progress:
                progress(count)
    return [problems[name] for name in sorted(problems)]


def find_all_problems(folder: SavePath, manifest: Manifest, progress: StartProgress) -> list[str]:
    """Returns `find_problems` for all files, and shows its progress."""
    advance = progress(sum(file.data_bytes for file in manifest.files()))
    return find_problems(folder, manifest, progress=advance)


def verify(
    folder: SavePath | Path,
    manifest: Manifest,
    files: Iterable[File] | None = None,
    *,
    part: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> None:
    """Raises DumpError for what `find_problems` finds.

    Objects that are unchanged since the save are left out, since their bucket guards them. Reading
    checks them too, so they cross the network once.
    """
    unverified = as_save_path(folder).unverified(manifest.files() if files is None else files)
    problems = find_problems(folder, manifest, unverified, part=part, progress=progress)
    if problems:
        more = f" {len(problems) - 1} more files are damaged." if len(problems) > 1 else ""
        raise DumpError(problems[0] + more)


def checksum_error(path: SavePath, file: File, block: int) -> Exception:
    """Reads a failed block again, and returns an error that blames the transfer or the file.

    A sound save must not be set aside for what a network did.
    """
    checksum = 0
    for data in path.read_range(*_block_span(file, block), READ_BYTES):
        checksum = crc32(data, checksum)
    if checksum == file.crc32[block]:
        return ObjectStoreError(f"{path} was damaged on its way here. Try again.")
    return DumpError(f"{path} fails its checksum. Use an earlier save.")


def _batches(blocks: list[tuple[File, int]]) -> Iterator[list[tuple[File, int]]]:
    """Yields the blocks in lists, since a small file takes less time to check than to hand over."""
    batch = []
    batch_bytes = 0
    for file, block in blocks:
        batch.append((file, block))
        batch_bytes += file.data_bytes
        if batch_bytes >= READ_BYTES or len(batch) == MOST_BATCHED_FILES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _block_span(file: File, block: int) -> tuple[int, int]:
    """Returns where in a file, counting its header, the bytes of one checksum start and stop."""
    start = spec.HEADER_BYTES + block * spec.BLOCK_BYTES
    return start, min(start + spec.BLOCK_BYTES, spec.HEADER_BYTES + file.data_bytes)


def _key_before(path: SavePath, offset: int) -> np.ndarray:
    """Returns the key that ends at this byte of a file, as an array."""
    return np.frombuffer(path.read_bytes(offset - 8, offset), "<i8")


def _in_order(keys: np.ndarray, limit: int | None) -> bool:
    """Returns whether the keys ascend, and with a `limit` are row numbers below it."""
    is_in_range = limit is None or not len(keys) or (keys[0] >= 0 and keys[-1] < limit)
    return bool(is_in_range and not np.any(keys[1:] <= keys[:-1]))
