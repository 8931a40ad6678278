"""The check that the CUDA kernels match the portable ones, before they train anything.

The inputs are multiples of 1/8, whose sums are exact in any order. So all but the optimizers' roots
and quotients must have the same bits.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_sharded_emb.format.specs.layout import STORAGE_DTYPES, Column
from keras_sharded_emb.format.specs.partition import Partition
from keras_sharded_emb.kernels import rules
from keras_sharded_emb.kernels.interface import (
    Bags,
    Gradient,
    Kernels,
    RequestSpec,
    Rounding,
    RowIds,
    Update,
)
from keras_sharded_emb.kernels.keys import KeyedRows, KeyQuery
from keras_sharded_emb.kernels.portable.kernels import PortableKernels
from keras_sharded_emb.kernels.portable.rows import gather_rows
from keras_sharded_emb.kernels.shards import Shards, Uniform

ROWS = 60
# One width takes vector loads, and one does not.
WIDTHS = (8, 5)
# The bags' lengths. One bag, and so its hot id, spans many blocks.
LENGTHS = (3, 0, 1, 5000, 40, 0)
# A result whose name has this prefix need only match within the tolerance.
ROUNDED = "rounded "
TOLERANCE = 1e-5
RULES = (
    rules.Sgd(momentum=0.0, nesterov=False, weight_decay=0.25),
    rules.Sgd(momentum=0.5, nesterov=True),
    rules.Adagrad(initial_accumulator_value=0.5, epsilon=1e-7),
    rules.PerRowAdagrad(initial_accumulator_value=0.5, epsilon=1e-7),
    rules.RmsProp(rho=0.9, momentum=0.0, epsilon=1e-7, centered=False),
    rules.Adam(beta_1=0.9, beta_2=0.99, epsilon=1e-7, amsgrad=False),
    rules.Ftrl(
        learning_rate_power=-0.5,
        initial_accumulator_value=0.5,
        l1_regularization_strength=0.1,
        l2_regularization_strength=0.1,
        l2_shrinkage_regularization_strength=0.1,
        beta=0.1,
    ),
)
# Each result, after the name that an error gives it.
Results = Iterator[tuple[str, tf.Tensor | tf.Variable | np.ndarray]]


def first_difference(kernels: Kernels, device: str) -> str | None:
    """Returns the name of the first result in which `kernels` differ from the portable set.

    Returns None if all match.
    """
    with tf.init_scope():
        with tf.device(device):
            found = list(_Trial(kernels).results())
        with tf.device("/CPU:0"):
            expected = list(_Trial(PortableKernels()).results())
    for (name, values), (_, wanted) in zip(found, expected, strict=True):
        tolerance = TOLERANCE if name.startswith(ROUNDED) else 0.0
        if values.shape != wanted.shape or not np.allclose(values, wanted, tolerance, tolerance):
            return name.removeprefix(ROUNDED)
    return None


class _Trial:
    """Runs a kernel set on small inputs, which are the same every time."""

    def __init__(self, kernels: Kernels) -> None:
        """Draws the weighted bags of ids on which `kernels` are tried, from a fixed seed."""
        self._kernels = kernels
        self._random = np.random.default_rng(0)
        # Every other id is 0, which makes that a hot id.
        ids = self._random.integers(ROWS - 10, size=sum(LENGTHS)) * (np.arange(sum(LENGTHS)) % 2)
        splits = tf.constant(np.cumsum([0, *LENGTHS]), tf.int64)
        self._bags = Bags(tf.constant(ids, tf.int64), splits, self._eighths(len(ids)))

    def results(self) -> Results:
        """Yields every result by name, as a float64 array."""
        for part in (self._sums, self._routes, self._updates, self._new_rows):
            for name, values in part():
                yield name, np.asarray(tf.cast(values, tf.float64))

    def _sums(self) -> Results:
        """Yields the results of pooling, spreading and merging."""
        kernels = self._kernels
        bags = self._bags
        tables = [self._table(width, dtype) for width in WIDTHS for dtype in STORAGE_DTYPES]
        for sums in kernels.pool(tables, [bags] * len(tables)):
            yield "pooled rows", sums
        gradients = [Gradient(bags, self._eighths(len(LENGTHS), width)) for width in WIDTHS]
        for matrix in kernels.spread(
            gradients, tf.constant([ROWS] * len(WIDTHS)), tf.constant(0.5)
        ):
            yield "spread gradients", matrix
        for merged in kernels.merge([[gradient, gradient] for gradient in gradients]):
            order = np.argsort(merged.bags.ids)
            yield "merged addresses", np.asarray(merged.bags.ids)[order]
            yield "merged gradients", np.asarray(merged.values)[order]

    def _routes(self) -> Results:
        """Yields the results of routing, answering its own messages as if ranks had sent them."""
        kernels = self._kernels
        features = []
        specs = []
        for kind, may_merge in (("mod", True), ("div", False), ("hash", True)):
            is_fixed = kind != "hash"
            partition = Partition(kind, ROWS if is_fixed else 0, 5, 3, 1)
            features.append(self._bags if is_fixed else Bags(self._bags.ids))
            specs.append(RequestSpec(partition, may_merge, is_fixed, is_fixed))
        # Kernel sets may name different ids, so only one is out of range.
        ids = [self._bags.ids, tf.constant([3, ROWS, 5], tf.int64)]
        bad_id = kernels.find_bad_id(ids, [ROWS, ROWS])
        yield "ids out of range", bad_id
        routes = kernels.route(features, specs, bad_id)
        yield "routes", routes.request_counts
        yield "messages", routes.messages.values
        requests = kernels.read_requests(routes.messages, specs).features
        answers = kernels.combine([self._eighths(ROWS, 2)] * len(specs), requests)
        for sums in kernels.combine(answers, routes.answers):
            yield "routed rows", sums

    def _updates(self) -> Results:
        """Yields the rows and slots after a step of each rule, and of SGD on 16-bit rows."""
        cases = [(rule, "float32", WIDTHS[index % 2]) for index, rule in enumerate(RULES)]
        cases += [(RULES[0], dtype, width) for dtype in STORAGE_DTYPES[1:] for width in WIDTHS]
        rounding = Rounding(RowIds(_integer(7), None, [1, 4], 6), tf.constant(3, tf.int64))
        with tf.device("/CPU:0"):
            changed_bits = tf.Variable(tf.zeros(ROWS // 8, tf.uint8), trainable=False)
        updates = [
            Update(
                rule,
                tf.constant(0.125),
                tf.constant(3.0),
                self._table(width, dtype),
                [self._table(1 if slot.per_row else width, fill=0.5) for slot in rule.slots()],
                [Gradient(self._bags, self._eighths(len(LENGTHS), width))],
                changed_bits,
                None if dtype == "float32" else rounding,
            )
            for rule, dtype, width in cases
        ]
        # `update` returns the rows that it has made non-finite.
        yield "spoiled rows", self._kernels.update(updates)
        yield "changed rows", changed_bits
        for update, (rule, dtype, _) in zip(updates, cases, strict=True):
            # The prefix lets a result match within a tolerance, as roots and quotients need.
            prefix = ROUNDED if dtype == "float32" else ""
            name = f"{prefix}{type(rule).__name__} updates in {dtype}"
            for shard in tf.nest.flatten([update.rows, update.slots]):
                yield name, shard

    def _new_rows(self) -> Results:
        """Yields initial rows, and what a dynamic table finds after adding and removing keys."""
        kernels = self._kernels
        initial = Uniform(-0.05, 0.1)
        width = WIDTHS[1]
        for dtype in STORAGE_DTYPES:
            shard = kernels.new_shard(range(3, 90, 4), Column(width, dtype=dtype), 5, initial)
            yield "initial rows", shard
        with tf.device("/CPU:0"):
            keys = _growing(1, tf.int64)
        values = _growing(width, tf.float32)
        table = KeyedRows(kernels.new_index(), _integer(0), _integer(9), keys, values, initial, [])
        universe = self._random.integers(-(2**63), 2**63 - 1, 900)
        for count in (10, 600):
            wanted = KeyQuery(tf.constant(self._random.choice(universe, count)))
            (addresses,) = kernels.find_rows([table], [wanted], create=True)
            yield "new rows", gather_rows(values, addresses)
        kernels.reindex(table, tf.unique(wanted.keys[:200])[0], tf.zeros(0, tf.int64))
        (addresses,) = kernels.find_rows([table], [KeyQuery(tf.constant(universe))], create=False)
        yield "found keys", addresses >= 0

    def _eighths(self, *shape: int) -> tf.Tensor:
        """Returns random multiples of 1/8, from -1 to 1."""
        return tf.constant(self._random.integers(-8, 9, shape) / 8, tf.float32)

    def _table(self, width: int, dtype: str = "float32", fill: float | None = None) -> Shards:
        """Returns a column of two shards, which holds `fill` or else random eighths."""
        shards = [self._eighths(ROWS // 2, width) for _ in range(2)]
        if fill is not None:
            shards = [values * 0 + fill for values in shards]
        return [tf.Variable(tf.cast(values, dtype)) for values in shards]


def _integer(value: int) -> tf.Variable:
    """Returns an int64 scalar variable on the host."""
    with tf.device("/CPU:0"):
        return tf.Variable(np.int64(value), trainable=False)


def _growing(width: int, dtype: tf.DType) -> Shards:
    """Returns an empty column of a dynamic table, as two variables that can grow."""
    return [tf.Variable(tf.zeros((0, width), dtype), False, shape=(None, width)) for _ in range(2)]
