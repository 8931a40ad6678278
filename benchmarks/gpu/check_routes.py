"""Checks of kse_route and kse_find_bad_id."""

import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.gpu import answers, cases, interface
from benchmarks.gpu.cases import Feature
from benchmarks.gpu.trial import Array, Trial, require, same

# Each is the kind, rows and shards.
PARTITIONS = [
    ("mod", 1_000, 1),
    ("mod", 2**40 + 3, 7),
    ("div", 100_003, 8),
    ("div", 2**35 + 1, 13),
    ("div", 3, 5),
    ("hash", 0, 6),
]
BAD_ID = (7, -(2**40) - 5)


class RouteCase(NamedTuple):
    """A feature to route, and the arrays that get the bags of its answers."""

    feature: Feature
    struct: interface.Feature
    answers: dict[str, Array]


class Expected(NamedTuple):
    """One feature's route.

    Attributes:
        headers: For each rank, the feature's words in the header of its message.
        bodies: For each rank, the feature's other words.
        answers: The arrays of `kse_answers`, by name.
    """

    by_rows: bool
    request_counts: np.ndarray
    headers: list[np.ndarray]
    bodies: list[np.ndarray]
    answers: dict[str, np.ndarray]


def routes(trial: Trial) -> None:
    """Checks every partition and kind of bag, with and without merging, all in one call."""
    ways = set()
    mixes = list(itertools.product(PARTITIONS, [*cases.BAG_KINDS, "empty"], (False, True)))
    # The owners of 300 ranks take the sort more than one pass.
    for ranks in (1, 5, 300):
        features = [_draw(trial, i, *mix, ranks) for i, mix in enumerate(mixes)]
        expected = [_expected(own.feature, own.struct) for own in features]
        _route(trial, features, expected)
        _route(trial, features[-3:-2], expected[-3:-2])
        for (_, kind, may_merge), route in zip(mixes, expected, strict=True):
            if may_merge and kind in ("ragged", "hot"):
                ways.add(route.by_rows)
    require(len(ways) == 2, "these cases never make the core choose one of its two ways")


def bad_ids(trial: Trial) -> None:
    """Checks that the first id out of range is found, and that the limit 0 allows any."""
    limits = [10, 0, 2**40, 5, 7]
    ids = [trial.random.integers(0, limit or 2**63, trial.size) for limit in limits]
    ids[1] = -ids[1]
    ids[3] = ids[3][:0]

    def check(expected: list[int]) -> None:
        features = [
            interface.LimitedIds(trial.put(own).at, len(own), limit)
            for own, limit in zip(ids, limits, strict=True)
        ]
        found = np.zeros(2, np.int64)
        trial.call("kse_find_bad_id", *interface.counted(features), found.ctypes.data)
        same("the bad id", found, expected)

    check([-1, -1])
    ids[4][-1] = 7
    check([4, 7])
    ids[2][trial.size // 2 :] = -np.arange(3, 3 + trial.size - trial.size // 2)
    check([2, -3])


def _draw(
    trial: Trial, i: int, partition: tuple[str, int, int], kind: str, may_merge: bool, ranks: int
) -> RouteCase:
    """Returns the i-th feature of a call, with bags of this `kind`."""
    name, rows, shards = partition
    # With few distinct ids it is cheaper to ask for rows, and with many for parts of bags.
    low, high = (0, rows) if rows else (-(2**63), 2**63)
    choices = trial.random.integers(low, high, 20 if i % 3 == 0 else trial.size)
    choices[:2] = low, high - 1
    feature = cases.draw_feature(trial, kind, trial.size // 4, choices, i % 5 < 3, exact=False)
    arrays = {"ids": trial.output(len(feature.ids))}
    if feature.has_splits:
        arrays["splits"] = trial.output(feature.count + 1)
    if feature.has_weights:
        arrays["weights"] = trial.output(len(feature.ids), np.float32)
    struct = interface.Feature(
        feature.struct,
        interface.Partition(interface.PARTITIONS.index(name), rows, shards, ranks, -i % ranks),
        interface.RequestSpec(may_merge, 0 < rows < 2**31, feature.has_splits, feature.has_weights),
        interface.Answers(**{field: array.at for field, array in arrays.items()}),
    )
    return RouteCase(feature, struct, arrays)


def _route(trial: Trial, features: list[RouteCase], expected: list[Expected]) -> None:
    """Routes the features in one call, and checks all that it writes."""
    count = len(features)
    ranks = features[0].struct.partition.ranks
    room = 4 * sum(len(own.feature.ids) for own in features) + ranks * (4 + 2 * count)
    words = np.zeros(room, np.int32)
    lengths = np.zeros(ranks, np.int32)
    request_counts = np.zeros((count, ranks), np.int32)
    word_counts = np.zeros((count, ranks), np.int32)
    answer_counts = np.zeros(count, np.int64)
    outputs = [words, lengths, request_counts, word_counts, answer_counts]
    routed = interface.Routed(*(array.ctypes.data for array in outputs))
    bad_id = np.array(BAD_ID)
    structs = interface.counted([own.struct for own in features])
    trial.call("kse_route", *structs, bad_id.ctypes.data, routed)

    messages = []
    for rank in range(ranks):
        headers = [route.headers[rank] for route in expected]
        bodies = [route.bodies[rank] for route in expected]
        messages.append(np.concatenate([bad_id.view(np.int32), *headers, *bodies]))
        sizes = [len(header) + len(body) for header, body in zip(headers, bodies, strict=True)]
        same("the word counts", word_counts[:, rank], sizes)
    same("the request counts", request_counts, [route.request_counts for route in expected])
    same("the messages' lengths", lengths, [len(message) for message in messages])
    same("the messages", words[: lengths.sum()], np.concatenate(messages))
    same("the answer counts", answer_counts, [len(route.answers["ids"]) for route in expected])
    for number, (own, route) in enumerate(zip(features, expected, strict=True)):
        for name, array in own.answers.items():
            wanted = route.answers[name]
            same(
                f"the answers' {name} of feature {number}", trial.get(array)[: len(wanted)], wanted
            )


def _expected(feature: Feature, struct: interface.Feature) -> Expected:
    """Returns a feature's route, worked out with NumPy."""
    partition = struct.partition
    spec = struct.spec
    kind = interface.PARTITIONS[partition.kind]
    owners, keys = answers.owners_and_keys(
        feature.ids, kind, partition.rows, partition.shards, partition.ranks, partition.first_rank
    )
    rows = _requests(feature.ids, owners)
    parts = _requests(feature.bag_numbers * partition.ranks + owners, owners)
    by_rows = bool(spec.may_merge) and len(rows[0]) <= len(parts[0])
    firsts, request_of_id = rows if by_rows else parts
    if by_rows:
        sent = firsts
        lengths = np.ones_like(firsts)
        weights = np.ones(len(firsts))
        pooling = {"ids": request_of_id, "splits": feature.splits, "weights": feature.weights}
    else:
        sent = np.argsort(owners, kind="stable")
        lengths = np.bincount(request_of_id)
        weights = feature.weights[sent]
        pooling = {
            "ids": request_of_id[np.sort(firsts)],
            "splits": np.searchsorted(np.sort(firsts), feature.splits),
            "weights": np.ones(len(firsts)),
        }

    key_counts = np.bincount(owners[sent], minlength=partition.ranks)
    request_counts = np.bincount(owners[firsts], minlength=partition.ranks)
    header = [key_counts]
    body = [_words(keys[sent], np.int32 if spec.has_short_keys else np.int64, key_counts)]
    if spec.has_splits:
        header.append(request_counts)
        body.append(_words(lengths, np.int32, request_counts))
    if spec.has_weights:
        body.append(_words(weights, np.float32, key_counts))
    bodies = [np.concatenate(pieces) for pieces in zip(*body, strict=True)]
    return Expected(by_rows, request_counts, list(np.stack(header, 1)), bodies, pooling)


def _requests(labels: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each request's first id is, and each id's request.

    A request has the ids of one label. Requests go by owner, and then by their first id.
    """
    _, firsts, label_of_id = np.unique(labels, return_index=True, return_inverse=True)
    order = np.lexsort((firsts, owners[firsts]))
    return firsts[order], np.argsort(order)[label_of_id]


def _words(values: np.ndarray, dtype: type, counts: np.ndarray) -> list[np.ndarray]:
    """Returns each rank's `counts` of the values, in `dtype`, as int32 words."""
    pieces: list[np.ndarray] = np.split(values.astype(dtype), np.cumsum(counts)[:-1])
    return [piece.view(np.int32) for piece in pieces]
