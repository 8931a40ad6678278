"""Draws a program from a seed: which part stands in each slot of the model, and the data."""

import random
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from ranks.cases.random_steps import forms, ops

ROWS = 7
ANY_OP = [*ops.ALONG, *ops.ALONG_BACKWARDS]
# A slot is "site" or "site detail". These are the parts that couple examples there, and how often
# the slot is the one that couples.
COUPLINGS = {
    "layer 1": (12, ANY_OP),
    "layer 2": (12, ANY_OP),
    "layer 3": (9, [*ops.ALONG_LAYERS]),
    "add_loss op": (3, ANY_OP),
    "add_loss reduction": (4, [*forms.ALONG_REDUCTIONS]),
    "loss op": (7, ANY_OP),
    "loss reduction": (5, [*forms.ALONG_REDUCTIONS]),
    "compute_loss op": (3, ANY_OP),
    "compute_loss reduction": (4, [*forms.ALONG_REDUCTIONS]),
    "metric op": (3, [*ops.ALONG]),
    "metric form": (6, [*forms.ALONG_METRICS]),
    "train_step op": (3, ANY_OP),
    "train_step reduction": (3, [*forms.ALONG_REDUCTIONS]),
    "train_step log": (3, [*forms.ALONG_REDUCTIONS]),
    "train_step gradients": (4, [*forms.ALONG_GRADIENTS]),
    "train_step target": (1, [*forms.ALONG_TARGETS]),
    "predict_step op": (3, [*ops.ALONG]),
}
# The harmless parts of the sites that a program may lack.
SITES = {
    "add_loss": {"op": ops.APART, "reduction": forms.APART_REDUCTIONS},
    "compute_loss": {"op": ops.APART, "reduction": forms.APART_REDUCTIONS},
    "metric": {"op": ops.APART, "form": forms.APART_METRICS},
    "train_step": {
        "op": ops.APART,
        "reduction": forms.APART_REDUCTIONS,
        "log": forms.APART_REDUCTIONS,
        "gradients": forms.APART_GRADIENTS,
    },
    "predict_step": {"op": ops.APART},
}
# The sizes of the batches of three ranks. Two ranks take the first two.
SIZES = (
    ((3, 3, 3), (2, 2), (1, 1, 1)),
    ((2, 2), (3, 3, 3), (2,)),
    ((3, 3, 1), (2, 2), (2, 1)),
    ((2, 1), (3, 3, 1), (3,)),
    ((1, 1), (4, 4, 2), (2, 2, 2)),
    ((3, 2), (3, 3, 3), (3, 3)),
    ((4,), (2, 2, 1), (1, 1)),
)


@dataclass
class Program:
    """A model and its data, as names and numbers.

    Attributes:
        parts: The name of the part in each slot.
        couplings: The slots whose parts couple examples.
        refusal: The words of the one refusal that the program deserves, if any.
        sizes: The sizes of each rank's batches.
        table: "dense", "masked", or the combiner of ragged ids.
        weights: Whether each "example" or each "token" has a sample weight.
        feed: "arrays", a "dataset", one whose batch size is "static", or a "generator".
    """

    seed: int
    parts: dict
    couplings: list
    sizes: tuple
    refusal: str | None = None
    calls: tuple = ("fit",)
    table: str = "dense"
    weights: str | None = None
    feed: str = "arrays"
    is_subclassed: bool = False

    @property
    def is_example_wise(self):
        return not self.couplings and not self.refusal

    @property
    def is_pooled(self):
        return self.table not in ("dense", "masked")

    def has(self, site):
        return any(slot.split()[0] == site for slot in self.parts)

    def __str__(self):
        settings = {name: value for name, value in vars(self).items() if value}
        for name in ("seed", "parts", "couplings"):
            settings.pop(name, None)
        lines = [", ".join(f"{name}={value}" for name, value in settings.items())]
        for slot, part in sorted(self.parts.items()):
            if slot in self.couplings:
                part += "  <- couples"
            lines.append(f"{slot}: {part}")
        return "\n".join(lines)


def draw(seed, ranks):
    """Makes a seed's program. The number of ranks changes only its data."""
    rng = random.Random(seed)
    program = Program(
        seed,
        parts={},
        couplings=[],
        sizes=rng.choice(SIZES)[:ranks],
        calls=("fit", *rng.choices([(), ("evaluate",), ("predict",)], [8, 1, 1])[0]),
        table=rng.choice(["dense", "dense", "masked", "masked", "sum", "mean"]),
        weights=rng.choice([None, None, "example", "token"]),
        feed=rng.choice(["arrays", "dataset", "static", "generator"]),
        is_subclassed=rng.random() < 0.2,
    )
    _draw_harmless_parts(program, rng)
    chance = rng.random()
    if chance < 0.03:
        _deserve_a_refusal(program, rng)
    elif chance < 0.52:
        for _ in range(rng.choices([1, 2], [9, 1])[0]):
            _couple(program, rng)
    if program.table == "masked" and program.parts.get("metric form") == "a function of the batch":
        # Stock Keras cannot apply a mask to one number.
        program.parts["metric form"] = "Mean of a maximum"
    if program.has("predict_step"):
        program.calls = ("fit", "predict")
    return program


def _draw_harmless_parts(program, rng):
    parts = program.parts
    parts["layer 1"] = rng.choice([*ops.APART])
    if rng.random() < 0.5:
        parts["layer 2"] = rng.choice([*ops.APART])
    if rng.random() < 0.3:
        parts["layer 3"] = rng.choice([*ops.APART_LAYERS])
    parts["loss form"] = rng.choice([*forms.KERAS_LOSSES, "function", "class", "class"])
    if parts["loss form"] != "function":
        parts["loss keras_reduction"] = rng.choice(forms.KERAS_REDUCTIONS)
    if parts["loss form"] not in forms.KERAS_LOSSES:
        parts["loss op"] = rng.choice([*ops.APART])
    for site in SITES:
        if rng.random() < (0.04 if site == "predict_step" else 0.14):
            _add_site(program, site, rng)


def _add_site(program, site, rng):
    if site == "loss":
        if program.parts["loss form"] in forms.KERAS_LOSSES:
            program.parts["loss form"] = "class"
            program.parts["loss op"] = rng.choice([*ops.APART])
        return
    for detail, choices in SITES.get(site, {}).items():
        program.parts.setdefault(f"{site} {detail}", rng.choice([*choices]))


def _put(program, slot, choices, rng):
    _add_site(program, slot.split()[0], rng)
    program.parts[slot] = rng.choice(choices)
    program.couplings.append(slot)


def _couple(program, rng):
    slot = rng.choices([*COUPLINGS], [share for share, _ in COUPLINGS.values()])[0]
    _put(program, slot, COUPLINGS[slot][1], rng)
    # Keras multiplies a loss that is one number by the weights, so there even a mean couples.
    is_weighted = program.weights or program.table == "masked"
    if slot == "loss reduction" and is_weighted and rng.random() < 0.3:
        program.parts[slot] = "mean"
    if slot == "metric op":
        program.parts["metric form"] = rng.choice(["a function of each token", "adds a sum"])


def _deserve_a_refusal(program, rng):
    program.refusal = rng.choice(["norm", "Horovod", "other axes"])
    if program.refusal == "norm":
        _put(program, "train_step gradients", forms.NORMS_OF_ALL, rng)
    elif program.refusal == "Horovod":
        site = rng.choice(["loss", "add_loss", "compute_loss"])
        _put(program, f"{site} reduction", [*forms.HOROVOD_REDUCTIONS], rng)
    elif rng.random() < 0.7:
        _put(program, "layer 1", [*ops.ALONG], rng)


def examples(program, rank):
    """Returns all of a rank's examples, as `(x, y)` or `(x, y, sample_weight)`."""
    rng = np.random.default_rng([program.seed, rank])
    count = sum(program.sizes[rank])
    shape = (count, ops.LENGTH, ops.WIDTH)
    ids = rng.integers(1, ROWS, (count, ops.LENGTH))
    lengths = rng.integers(1, ops.LENGTH + 1, count)
    if program.table == "masked":
        ids[np.arange(ops.LENGTH) >= lengths[:, None]] = 0
    if program.is_pooled:
        lengths = rng.integers(0, ops.LENGTH + 1, count)
        ids = tf.RaggedTensor.from_tensor(ids, lengths)
    # The noise keeps two examples with the same id from tying.
    x = {"ids": ids, "noise": rng.uniform(-1, 1, shape).astype("float32")}
    if program.refusal == "other axes":
        x["history"] = rng.uniform(-0.3, 0.3, (count, 2 + rank)).astype("float32")
    y = rng.uniform(-1, 1, shape).astype("float32")
    if program.weights is None:
        return x, y
    weights_shape = (count, 1) if program.weights == "example" else shape[:2]
    return x, y, rng.uniform(0.3, 1.7, weights_shape).astype("float32")


def batches(program, rank):
    data = examples(program, rank)
    ends = np.cumsum(program.sizes[rank])
    return [
        tf.nest.map_structure(lambda array: array[end - size : end], data)
        for size, end in zip(program.sizes[rank], ends, strict=True)
    ]


def joined_batches(program):
    """Returns each step's batches of all ranks, concatenated in rank order."""
    ranks = len(program.sizes)
    by_rank = [batches(program, rank) for rank in range(ranks)]
    joined = []
    for step in range(max(map(len, by_rank))):
        present = [own[step] for own in by_rank if step < len(own)]
        for x, *_ in present:
            if "history" in x:
                # The model sums a history, so zeros do not change it.
                missing = 1 + ranks - x["history"].shape[1]
                x["history"] = np.pad(x["history"], [(0, 0), (0, missing)])
            if program.is_pooled:
                x["ids"] = x["ids"].to_tensor(-1, shape=[None, ops.LENGTH])
        joined.append(tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *present))
    return joined
