"""A training step of whole models, beside the same in PyTorch with FBGEMM's tables."""

import collections
import dataclasses
import functools
from pathlib import Path
from typing import Any

import keras
import numpy as np

import keras_sharded_emb as kse
from benchmarks import workloads
from benchmarks.contenders.base import CHECKED_STEPS, known_values
from benchmarks.contenders.tensorflow_step import ADAGRAD_SETTINGS, cycle
from benchmarks.harness.heats import Entry, Track
from benchmarks.harness.launch import Launch
from benchmarks.harness.workers import Worker
from benchmarks.recommenders import RECOMMENDERS, Batch, Recommender, Size
from benchmarks.wide.cases import Bench, case
from benchmarks.wide.samples import Fit
from benchmarks.wide.timing import Timing, in_turns
from benchmarks.workloads import BATCHES

# Few enough that the 60 tables of two DeepFMs take 1.3 GB.
_ROWS = 250_000
# The ids follow a power law, so these first rows are trained most.
_COMPARED_ROWS = 200
_TOLERANCE = 0.02
_TORCH = Launch("torch")
model_case = functools.partial(case, "distribute", peer="PyTorch with FBGEMM", unit="in a batch")


@model_case(sizes=(128, 2_048))
def deepfm(batch_size: int, bench: Bench) -> Timing:
    return _race_recommender(RECOMMENDERS["deepfm"], "DeepFm", batch_size, bench)


@model_case(sizes=(128, 2_048))
def dcn(batch_size: int, bench: Bench) -> Timing:
    return _race_recommender(RECOMMENDERS["dcn"], "Dcn", batch_size, bench)


@model_case(sizes=(128, 1_024))
def din(batch_size: int, bench: Bench) -> Timing:
    return _race_recommender(RECOMMENDERS["din"], "Din", batch_size, bench)


@model_case(sizes=(32, 256))
def sasrec(batch_size: int, bench: Bench) -> Timing:
    return _race_recommender(RECOMMENDERS["transformer"], "SasRec", batch_size, bench)


@case("RowWiseAdagrad", peer="FBGEMM", sizes=(128, 2_048), unit="in a batch")
def row_wise_adagrad(batch_size: int, bench: Bench) -> Timing:
    """Times the tables alone, as `benchmarks.compare` does.

    FBGEMM's row-wise update is far slower on some processors than on others.
    """
    tables = [workloads.TableShape(f"table_{index}", _ROWS, 64, 1, 40, True) for index in range(8)]
    path = bench.folder / "workload"
    workloads.generate(tables, batch_size).save(path)
    options = {"workload": str(path), "row_wise": True}
    track = Track(bench.pool, rounds=2)
    heat = track.run(
        {
            "ours": Entry("ours:Collection", Launch(), options),
            "peer": Entry("torch_tables:Fbgemm", _TORCH, options),
        }
    )
    track.abandon()
    return Timing(heat["ours"].median / 1e3, heat["peer"].median / 1e3)


def _race_recommender(recommender: Recommender, twin: str, batch_size: int, bench: Bench) -> Timing:
    """Times `fit` beside the class `twin` of `torch_recommenders.py`."""
    size = dataclasses.replace(
        recommender.realistic, rows=_ROWS, batch_size=batch_size, stacked_outputs=True
    )
    batches = [recommender.make_batch(size, seed) for seed in range(BATCHES)]
    # The two frameworks draw other masks, so they are compared without dropout.
    ours = _fit_of(recommender, dataclasses.replace(size, dropout=0.0), batches)
    arrays = bench.folder / "arrays.npz"
    _write_arrays(arrays, ours.model, batches)
    shape = {"rows": size.rows, "width": size.width, "length": size.length}
    peer = bench.pool.take(_TORCH)
    peer.call("build", f"torch_recommenders:{twin}", {"arrays": str(arrays), **shape})
    _assert_same_training(ours, peer)
    if size.dropout:
        ours = _fit_of(recommender, size, batches)
        peer.call("set_dropout", size.dropout)

    def peer_seconds() -> float:
        return float(np.mean(peer.call("turn", BATCHES, True)))

    def seconds_with(threads: str) -> float:
        peer.call("configure", threads)
        return peer_seconds()

    peer.call("configure", min(peer.call("configurations")[0], key=seconds_with))
    timing = in_turns(ours.step_seconds, peer_seconds)
    bench.pool.give_back(peer)
    return timing


def _fit_of(recommender: Recommender, size: Size, batches: list[Batch]) -> Fit:
    keras.utils.set_random_seed(0)
    model = kse.distribute(recommender.build(size))
    model.compile(keras.optimizers.Adagrad(**ADAGRAD_SETTINGS), recommender.loss)
    rows_of = functools.cache(lambda width: known_values((size.rows, width), width, limit=0.05))
    for table in _tables(model):
        kse.load_rows(table, rows_of(table.output_dim))
    return Fit(model, cycle(batches))


def _tables(model: keras.Model) -> list[Any]:
    """Returns the tables in the twin's order: by width, and then by name."""
    tables: dict[str, Any] = {}
    for layer in model.layers:
        if isinstance(layer, kse.EmbeddingCollection):
            tables.update(layer.tables)
        elif isinstance(layer, kse.ShardedEmbedding):
            tables[layer.name] = layer
    by_name = [tables[name] for name in sorted(tables, key=_by_number)]
    return sorted(by_name, key=lambda table: table.output_dim)


def _by_number(name: str) -> tuple[int, str]:
    """Sorts names that differ in a number by that number, so "dense_9" before "dense_10"."""
    return len(name), name


def _write_arrays(path: Path, model: keras.Model, batches: list[Batch]) -> None:
    """Writes the batches and the dense weights, as `TorchRecommender` reads them."""
    arrays = {
        f"{index}/{name}": values
        for index, (inputs, labels) in enumerate(batches)
        for name, values in {**inputs, "labels": labels}.items()
    }
    layers_of = collections.defaultdict(list)
    # Keras numbers the layers of a class as they are made.
    for layer in sorted(model.layers, key=lambda layer: _by_number(layer.name)):
        if not isinstance(layer, kse.EmbeddingCollection | kse.ShardedEmbedding):
            layers_of[type(layer).__name__].append(layer)
    for kind, layers in layers_of.items():
        for index, layer in enumerate(layers):
            for position, weight in enumerate(layer.get_weights()):
                arrays[f"{kind}/{index}/{position}"] = weight
    np.savez(path, **arrays)


def _assert_same_training(ours: Fit, peer: Worker) -> None:
    """Raises unless each table's rows move alike. The later step depends on every dense update."""
    tables = _tables(ours.model)
    ids = np.arange(_COMPARED_ROWS)
    starts = [table.read_rows(ids) for table in tables]
    ours.time(CHECKED_STEPS)
    peer.call("time", CHECKED_STEPS)
    theirs = peer.call("first_rows", _COMPARED_ROWS)[0]
    for table, start, expected in zip(tables, starts, theirs, strict=True):
        error = np.linalg.norm(table.read_rows(ids) - expected) / np.linalg.norm(expected - start)
        if not error <= _TOLERANCE:
            raise AssertionError(f"The updates of a table differ from PyTorch's by {error:.2%}.")
