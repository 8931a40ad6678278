"""Gives a saved table the files that many ranks would have written over many increments."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from keras_sharded_emb.format.dump.folders import find_dump
from keras_sharded_emb.format.dump.manifest import new_id
from keras_sharded_emb.format.dump.parsing import read_manifest
from keras_sharded_emb.format.dump.writer import DumpWriter, write_manifest
from keras_sharded_emb.format.specs.partition import Partition


def rows_of(ids, versions, width):
    """Each row tells its id and the save that wrote it. Both are exact in float32."""
    return (ids % 1000 + 1000 * versions).astype(np.float32)[:, None] + np.arange(width, dtype="f4")


def rewrite_table(path, keys, ranks, increments, changed=0.01, deleted=0.0):
    """Replaces the pieces of the only table in the checkpoint or export at `path`.

    Args:
        keys: The ids of the full save, ascending. For a fixed table they must be all.
        changed, deleted: The part of `keys` that each increment writes, and removes.

    Returns:
        The ids that the table then has, and their rows.
    """
    folder = find_dump(Path(path))
    manifest = read_manifest(folder)
    (table,) = manifest.tables.values()
    kind = "hash" if table.has_keys else "mod"
    owners = Partition(kind, len(keys), ranks, ranks).owner(keys)
    random = np.random.default_rng(0)
    # For each key, the last save that wrote it, or -1 if it has been removed since.
    versions = np.zeros(len(keys), np.int64)

    with DumpWriter(folder, new_id()) as writer:

        def write(chosen, columns, as_ranges=False):
            pieces = []
            for rank in range(ranks):
                own = chosen[owners[chosen] == rank]
                values = {"rows": rows_of(keys[own], versions[own], table.output_dim)}
                ids = range(rank, len(keys), ranks) if as_ranges else None
                pieces += writer.write_piece(columns, [(keys[own], values)], ids)
            return tuple(pieces)

        full = write(np.arange(len(keys)), table.columns, not table.has_keys)
        groups = []
        for version in range(1, increments + 1):
            draws = random.random(len(keys))
            written = np.flatnonzero(draws < changed)
            removed = np.flatnonzero(draws >= 1 - deleted)
            versions[written] = version
            versions[removed] = -1
            groups.append(write(written, table.columns) + write(removed, {}))

    for file in table.files():
        (folder / file.name).unlink()
    manifest.tables[table.name] = replace(table, pieces=full, increments=tuple(groups))
    write_manifest(folder, manifest)
    is_held = versions >= 0
    return keys[is_held], rows_of(keys[is_held], versions[is_held], table.output_dim)


def scattered_keys(count):
    """Distinct ascending keys of either sign, as hashes are."""
    return np.unique(np.random.default_rng(1).integers(-(2**62), 2**62, count))
