"""A memory-mapped file and RocksDB as stores of records. `speed.py` runs this in a process.

A step here only reads the batch's distinct records, adds to them and writes them back. Finding the
distinct ids, pooling and the rest of the model are left out, in the peers' favour.
"""

import argparse
import json
import mmap
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

CHUNK = 1 << 16


def mapped_file(
    folder: Path,
    rows: int,
    values: int,
    memory: int,
    warm: list[np.ndarray],
    timed: list[np.ndarray],
) -> float:
    """It starts with `memory` of the latest used pages, and evicts or writes none while timed."""
    with open(folder / "mapped", "w+b") as file:
        for start in range(0, rows, CHUNK):
            file.write(np.ones((min(CHUNK, rows - start), values), np.float32).data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapped = mmap.mmap(file.fileno(), 0)
        mapped.madvise(mmap.MADV_RANDOM)
        records = np.frombuffer(mapped, np.float32).reshape(rows, values)
        per_page = mmap.PAGESIZE // (4 * values)
        last_use = np.full(rows // per_page + 1, -1)
        for step, ids in enumerate(warm):
            last_use[ids // per_page] = step
        pages = np.sort(np.argsort(-last_use)[: memory // mmap.PAGESIZE])
        for page in pages.tolist():
            mapped.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, mmap.PAGESIZE)
        records[pages * per_page, 0] += 1
        began = time.perf_counter()
        for ids in timed:
            records[ids] += 1
        return (time.perf_counter() - began) / len(timed)


def rocksdb(
    folder: Path,
    rows: int,
    values: int,
    memory: int,
    warm: list[np.ndarray],
    timed: list[np.ndarray],
) -> float:
    """Direct I/O, with `memory` divided between the block cache and two write buffers."""
    import rocksdict

    blocks, options = rocksdict.BlockBasedOptions(), rocksdict.Options(raw_mode=True)
    blocks.set_block_cache(rocksdict.Cache(memory // 2))
    blocks.set_bloom_filter(10, False)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(memory // 4)
    options.set_max_write_buffer_number(2)
    options.set_use_direct_reads(True)
    options.set_use_direct_io_for_flush_and_compaction(True)
    store, writing = rocksdict.Rdict(str(folder / "rocksdb"), options), rocksdict.WriteOptions()
    writing.disable_wal = True
    reading = rocksdict.ReadOptions()
    reading.set_async_io(True)
    store.set_read_options(reading)

    def as_bytes(array: np.ndarray) -> list[bytes]:
        return list(
            array.reshape(len(array), -1).view(f"V{array.nbytes // len(array)}")[:, 0].tolist()
        )

    def put(keys: list[bytes], records: np.ndarray) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, record in zip(keys, as_bytes(records), strict=True):
            batch.put(key, record)
        store.write(batch, writing)

    def step(ids: np.ndarray) -> None:
        keys = as_bytes(ids.astype(">i8"))
        put(keys, np.frombuffer(b"".join(store.get(keys)), np.float32).reshape(-1, values) + 1)

    for start in range(0, rows, CHUNK):
        ids = np.arange(start, min(start + CHUNK, rows))
        put(as_bytes(ids.astype(">i8")), np.ones((len(ids), values), np.float32))
    store.flush()
    # Enough to fill the block cache and the write buffers several times.
    for ids in warm[-60:]:
        step(ids)
    began = time.perf_counter()
    for ids in timed:
        step(ids)
    return (time.perf_counter() - began) / len(timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="with the ids in warm.npy and timed.npy")
    for name in ("rows", "values", "memory"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    steps = [list(map(np.unique, np.load(given.folder / f"{x}.npy"))) for x in ("warm", "timed")]
    arguments: Any = given.folder, given.rows, given.values, given.memory, *steps
    print(json.dumps({peer.__name__: peer(*arguments) for peer in (mapped_file, rocksdb)}))


if __name__ == "__main__":
    main()
