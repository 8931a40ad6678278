"""Choosing rows to evict, as native/core/eviction.h does, in NumPy.

`KeyKernels` describes the proposals, and each function's result.
"""

import numpy as np

from keras_sharded_emb.kernels.portable.ranking import MinimumTree


def propose(trees: list[MinimumTree], counts: np.ndarray) -> np.ndarray:
    """Returns proposals for the `counts` lowest rows of each tree."""
    proposals = [np.zeros((0, 5), np.int64)]
    for table in np.flatnonzero(counts):
        proposals.append(np.insert(trees[table].lowest(counts[table]), 0, table, axis=1))
    return np.concatenate(proposals)


def choose(
    rank: int, proposals: np.ndarray, counts: np.ndarray, lengths: np.ndarray
) -> list[np.ndarray]:
    """Returns which of a rank's proposals are among the lowest, and whether that is final."""
    tables = proposals[:, 0]
    owners = proposals[:, 4]
    # `lexsort` compares by its last key first.
    order = np.lexsort(proposals.T[3::-1])
    starts = np.searchsorted(tables[order], np.arange(len(counts)))
    is_taken = np.zeros(len(proposals), bool)
    is_taken[order] = np.arange(len(order)) < (starts + counts)[tables[order]]
    taken_by_rank = np.zeros((len(counts), owners.max(initial=0) + 1), np.int64)
    np.add.at(taken_by_rank, (tables[is_taken], owners[is_taken]), 1)
    is_final = (lengths == counts) | (taken_by_rank.max(1) < lengths)
    return [np.flatnonzero(is_taken[owners == rank]), np.array(is_final.all())]


def plan(proposals: np.ndarray, *sizes: np.ndarray) -> list[np.ndarray]:
    """Returns the fields of each table's `Removal`, one table after the other."""
    fields = []
    starts = np.searchsorted(proposals[:, 0], np.arange(1, len(sizes)))
    for size, own in zip(sizes, np.split(proposals, starts), strict=True):
        addresses = own[:, 4]
        new_size = size - len(own)
        moved_from = np.setdiff1d(new_size + np.arange(len(own)), addresses, assume_unique=True)
        fields += [own[:, 3], addresses, addresses[addresses < new_size], moved_from]
    return fields
