"""Checks of kse_fill_rows, of copies, of very large tables, and of refusals."""

import itertools

import numpy as np
import torch

from benchmarks.gpu import answers, cases, interface
from benchmarks.gpu.cases import Feature, Gradient, Matrix, draw_values
from benchmarks.gpu.interface import counted
from benchmarks.gpu.trial import Array, NoRoom, Trial, require, same

SEED = -(2**61) + 99


def initial_rows(trial: Trial) -> None:
    """Checks that kse_fill_rows writes the right bits, and only in the rows that it is given."""
    # The second range is below float16's least normal value, and the third is a constant.
    ranges = itertools.cycle([(-0.05, 0.1), (-1e-5, 2e-5), (0.3, 0.0), (1.0, 7.0)])
    for i, (width, held_as) in enumerate(itertools.product(cases.WIDTHS, interface.FORMATS)):
        count = cases.id_count(trial, width) // 4
        (offset, scale) = next(ranges)
        table = Matrix(trial, np.full((count + 7, width), 9.0), held_as, 1 + i % 5)
        wanted = interface.NewRows(table.struct, 5, count, None, 2**35, 3, trial.put(SEED).at)
        wanted.offset = offset
        wanted.scale = scale
        ids = 2**35 + 3 * np.arange(count)
        if i // 4 % 2:
            ids = trial.random.integers(-(2**63), 2**63, count)
            wanted.ids = trial.put(ids).at
        trial.call("kse_fill_rows", wanted)
        new = answers.initial_rows(ids, width, SEED, offset, scale)
        table.values[5:-2] = answers.round_to_nearest(new, held_as)
        same(f"rows ({table.label})", table.read(), table.values)


def far_rows(trial: Trial) -> None:
    """Checks a shard of over 2^31 values, then a table of over 2^32 addresses. Each takes 8 GiB."""
    _far_rows(trial, "float32", 128, 1, 2**24)
    _far_rows(trial, "bfloat16", 1, 3, 2**32)


def _far_rows(trial: Trial, held_as: str, width: int, shard_count: int, far: int) -> None:
    """Pools, updates and fills a few rows of a table that reaches just past the address `far`."""
    # An offset that wraps around lands on one of the low addresses.
    addresses = np.concatenate([start + np.arange(8) for start in (0, far // 4, far // 2, far)])
    values = draw_values(trial, (len(addresses), width), True)
    held = cases.encoded(values, held_as)
    limit = far + 8
    row_bytes = held[0].nbytes
    if trial.core.device.free_bytes() < limit * row_bytes + 2**30:
        raise NoRoom("it needs 9 GiB of free memory")
    shard_bytes = (limit // shard_count + 1) * row_bytes
    shards = [trial.core.empty(shard_bytes) for _ in range(shard_count)]
    rows = interface.rows_at([shard.data_ptr() for shard in shards], width, limit, held_as)
    views = [
        shards[address % shard_count][address // shard_count * row_bytes :][:row_bytes]
        for address in addresses.tolist()
    ]
    for view, row in zip(views, held, strict=True):
        view.copy_(torch.from_numpy(row.view(np.uint8)))

    def read() -> np.ndarray:
        return cases.decoded(
            np.stack([trial.get(Array(view, held.dtype, (width,))) for view in views])
        )

    order = trial.random.permutation(np.tile(np.arange(len(addresses)), 2))
    feature = Feature(trial, addresses[order])
    sums = trial.output((len(order), width), np.float32)
    trial.call("kse_pool", interface.Lookup(rows, feature.struct, sums.at), 1)
    same(f"{held_as} sums", trial.get(sums), values[order])

    # The new values are exact in 16 bits too.
    gradient = Gradient(feature, draw_values(trial, (len(order), width), True))
    seed = trial.put(SEED).at
    settings = trial.put([0.5, 0, 0, 0, 0, 0], np.float32).at
    table = interface.Table(interface.RULES.index("sgd"), settings, rows, seed=seed, step=seed)
    trial.call("kse_update", gradient.struct(trial, 0, feature.ids), 1, table, 1, None, None)
    values -= 0.5 * cases.merged([gradient], limit)[1]
    same(f"updated {held_as} rows", read(), values)

    trial.call("kse_fill_rows", interface.NewRows(rows, far, 8, None, 0, 1, seed, 2, 1))
    values[-8:] = answers.round_to_nearest(
        answers.initial_rows(np.arange(8), width, SEED, 2, 1), held_as
    )
    same(f"filled {held_as} rows", read(), values)


def copies(trial: Trial) -> None:
    """Checks that kse_copy and kse_copy_and_wait move just the bytes that they are asked to."""
    values = trial.random.integers(0, 2**63, trial.size)
    target = trial.output(len(values) + 1)
    host = np.zeros(len(values) + 1, np.int64)
    trial.call("kse_copy", target.at, trial.put(values).at, values.nbytes)
    trial.call("kse_copy_and_wait", host.ctypes.data, target.at, values.nbytes)
    same("what was read", host, np.append(values, 0))
    same("the copy", trial.get(target), np.append(values, -77))


def refusals(trial: Trial) -> None:
    """Checks that a call that lacks scratch, or has a wrong argument, queues nothing."""
    matrix = Matrix(trial, np.ones((4, 4)))
    scale = trial.put(1, np.float32).at
    gradient = Gradient(Feature(trial, np.arange(4)), np.zeros((4, 4)))
    arguments = gradient.struct(trial, 0), 1, matrix.struct, 1, scale
    ran = trial.core.call("kse_spread", trial.core.context(), *arguments)
    require(not ran, "kse_spread ran without scratch")
    disordered = counted([gradient.struct(trial, 1), gradient.struct(trial, 0)])
    try:
        trial.call("kse_spread", *disordered, *counted([matrix.struct] * 2), scale)
    except ValueError:
        same("the matrix", matrix.read(), matrix.values)
    else:
        raise AssertionError("kse_spread took gradients that are out of order")
