"""What the two retrieval examples share: users' histories, a held-out last item, and the scores."""

import argparse
import collections
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import keras_sharded_emb as kse
from keras_sharded_emb.data import read_csv

PADDING, K = 0, 100
COLUMNS = ["userId", "movieId", "timestamp"]


class Split(NamedTuple):
    """Each user's items from the oldest on, and the one that came next. Ids count from 1."""

    histories: list[np.ndarray]
    targets: np.ndarray
    num_ids: int

    def counts(self) -> np.ndarray:
        return np.bincount(np.concatenate(self.histories), minlength=self.num_ids)


def make_parser(description: str, **defaults: Any) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", help=f"a CSV file with the columns {', '.join(COLUMNS)}")
    parser.add_argument(
        "--validate", action="store_true", help="drop each last item, and score the one before it"
    )
    parser.add_argument("--length", type=int, help="how many recent items a query sees")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--batch-size", type=int, help="over all ranks")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(**defaults)
    return parser


def generate_views(path: Path, seed: int) -> None:
    """Writes 200 users, each of whom wanders slowly along a ring of 1,000 items."""
    random = np.random.default_rng(seed)
    steps = random.integers(1, 12, (200, 40))
    items = (random.integers(1000, size=(200, 1)) + steps.cumsum(1)) % 1000
    rows = (f"{user},{item},{time}" for (user, time), item in np.ndenumerate(items))
    path.write_text("\n".join([",".join(COLUMNS), *rows]))


def load(options: argparse.Namespace) -> Split:
    """Every rank reads everything, so that all of them number the items alike."""
    with tempfile.TemporaryDirectory() as scratch:
        path = options.data or Path(scratch) / "views.csv"
        if not options.data:
            if kse.rank() == 0:
                print("No --data given: training on generated views.")
            generate_views(path, options.seed)
        batches = list(read_csv(path, 65_536, columns=COLUMNS, rank=0, size=1))
    users, items, times = (np.concatenate([batch[name] for batch in batches]) for name in COLUMNS)
    catalogue, ids = np.unique(items, return_inverse=True)
    by_user = collections.defaultdict(list)
    for row in np.argsort(times, kind="stable"):
        by_user[users[row]].append(ids[row] + 1)
    lists = [np.array(x[: len(x) - options.validate]) for x in by_user.values() if len(x) > 3]
    return Split([x[:-1] for x in lists], np.array([x[-1] for x in lists]), len(catalogue) + 1)


def latest(history: np.ndarray, length: int) -> np.ndarray:
    """Its last items, with padding in front."""
    return np.pad(history[-length:], (max(length - len(history), 0), 0), constant_values=PADDING)


def own_share(examples: Any) -> Any:
    return examples[kse.rank() :: kse.size()]


def popularity_recall(split: Split) -> float:
    ranking = np.argsort(-split.counts()[1:], kind="stable") + 1
    lists = (ranking[~np.isin(ranking, history)][:K] for history in split.histories)
    return float(np.mean([target in ids for ids, target in zip(lists, split.targets, strict=True)]))


def report(encoder: keras.Model, items: Any, split: Split) -> None:
    """Searches all items but a user's own. `encoder` makes a query of the latest ones."""
    recent = keras.Input(encoder.input_shape[1:], dtype="int64")
    seen = keras.Input((None,), dtype="int64", ragged=True)
    target = keras.Input((), dtype="int64")
    queries = encoder(recent)
    outputs = {
        "loss": kse.SoftmaxLoss(items)(queries, target),
        "ids": kse.TopK(items, K)(queries, exclude=seen)[1],
    }
    judge = kse.distribute(keras.Model([recent, seen, target], outputs))
    metrics = [kse.RecallAtK(K), kse.NDCGAtK(K), kse.MeanReciprocalRank(K)]
    judge.compile(loss={"loss": kse.PrecomputedLoss()}, metrics={"ids": metrics})

    histories, targets = own_share(split.histories), own_share(split.targets)
    inputs = [
        np.array([latest(history, recent.shape[1]) for history in histories]),
        tf.RaggedTensor.from_row_lengths(np.concatenate(histories), list(map(len, histories))),
        targets,
    ]
    logs = judge.evaluate(inputs, {"ids": targets}, 256, verbose=0, return_dict=True)
    if kse.rank() == 0:
        scores = {name: logs[f"ids_{name}_at_{K}"] for name in ("recall", "ndcg", "mrr")}
        print(json.dumps({**scores, "popularity": popularity_recall(split), "ranks": kse.size()}))
