"""Sorts and merges streams of keys in bounded memory. Each key carries a position."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

# Some keys, and for each a position that says where its row is.
Keyed = tuple[np.ndarray, np.ndarray]

RUN_KEYS = 1 << 21
MERGE_KEYS = 1 << 20
# A key and its position in a scratch file, as two int64.
_PAIR_BYTES = 16
_LARGEST_KEY = np.iinfo(np.int64).max


def keys_per_stream(sizes: Sequence[int]) -> list[int]:
    """Returns how many keys each stream should hand to `merge` at a time, given their sizes.

    Their chunks then cover about the same range of keys.
    """
    total = max(sum(sizes), 1)
    return [max(1, MERGE_KEYS * size // total) for size in sizes]


def join(chunks: Sequence[Keyed]) -> Keyed:
    """Returns the keys of some chunks end to end, and their positions."""
    keys, positions = zip(*chunks, strict=True)
    return np.concatenate(keys), np.concatenate(positions)


def merge(streams: Sequence[Iterator[Keyed]]) -> Iterator[Keyed]:
    """Merges streams of ascending keys into one, and yields it in chunks with the positions.

    A key's copies arrive in the same chunk, the first stream's first.
    """
    empty = np.empty(0, np.int64)
    # For each stream that has keys left, those that have been read from it.
    heads = dict.fromkeys(range(len(streams)), (empty, empty))
    # For each stream that has not ended, the length of its last chunk.
    lengths = dict.fromkeys(heads, 0)
    while True:
        for index, length in list(lengths.items()):
            # If only empty heads were filled, a round would pass just one stream's chunk.
            if 2 * len(heads[index][0]) > length:
                continue
            chunk = next((chunk for chunk in streams[index] if len(chunk[0])), None)
            if chunk is None:
                del lengths[index]
            else:
                lengths[index] = len(chunk[0])
                heads[index] = join([heads[index], chunk])
        heads = {index: head for index, head in heads.items() if len(head[0])}
        if not heads:
            return
        # No later chunk of any stream can have a key below this.
        bound = min((heads[index][0][-1] for index in lengths), default=_LARGEST_KEY)
        taken = []
        for index, (keys, positions) in heads.items():
            # The first test keeps the merge moving even on keys that are out of order.
            cut = len(keys) if keys[-1] == bound else int(keys.searchsorted(bound, "right"))
            taken.append((keys[:cut], positions[:cut]))
            heads[index] = keys[cut:], positions[cut:]
        keys, positions = join(taken)
        order = np.argsort(keys, kind="stable")
        yield keys[order], positions[order]


def sort_keys(chunks: Iterable[np.ndarray], scratch: Path) -> Iterator[Keyed]:
    """Yields the keys in ascending order, with the position that each had in the input."""

    def with_positions() -> Iterator[Keyed]:
        """Yields each chunk of keys with their positions in the whole input."""
        total = 0
        for keys in chunks:
            yield keys, np.arange(total, total + len(keys))
            total += len(keys)

    return sort_keyed(with_positions(), scratch)


def sort_keyed(chunks: Iterable[Keyed], scratch: Path) -> Iterator[Keyed]:
    """Yields the keys in ascending order, each with the position that it came with.

    Every chunk becomes a sorted run in a nameless file under `scratch`, so chunks should hold
    about `RUN_KEYS` keys.
    """
    with tempfile.TemporaryFile(dir=scratch) as file:
        runs = []
        total = 0
        for keys, positions in chunks:
            order = np.argsort(keys)
            file.write(np.stack([keys[order], positions[order]], axis=1, dtype=np.int64).data)
            runs.append((total, total + len(keys)))
            total += len(keys)
        file.flush()
        steps = keys_per_stream([stop - start for start, stop in runs])

        def read_run(start: int, stop: int, step: int) -> Iterator[Keyed]:
            """Yields the keys and positions `start` to `stop` of the scratch file, in chunks."""
            for first in range(start, stop, step):
                count = min(step, stop - first)
                data = os.pread(file.fileno(), _PAIR_BYTES * count, _PAIR_BYTES * first)
                pairs = np.frombuffer(data, np.int64)
                yield pairs[0::2].copy(), pairs[1::2].copy()

        yield from merge([read_run(*run, step) for run, step in zip(runs, steps, strict=True)])
