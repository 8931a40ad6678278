"""How lookups find what a table's rows need to catch up, whenever those lookups were traced.

A trace holds the variables that existed when it was made. But a lookup is often traced before its
table's optimizer is built, and outlives that optimizer. So it takes a `LagLink`, which lasts as
long as the table.
"""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat import gpus
from keras_sharded_emb.compat.graphs import call_python_for_many, eagerly, host_variable
from keras_sharded_emb.format.specs.catch_up import MOST_NODES, STAMPS, CatchUp, Timeline
from keras_sharded_emb.kernels.history import StepHistory

# The order of `Motion` in native/core/shared/catch_up.h.
MOTIONS = ("none", "momentum", "adam", "ftrl")

_lag_numbers = itertools.count(1)
_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Lag:
    """What one table's rows need to catch up with one optimizer; see `format.specs.catch_up`.

    Attributes:
        columns: The variables of the optimizer's slots and of the stamps, by name.
        member: The table's place in `history`.
        number: Tells it from every other, and from 0, which stands for none.
    """

    catch_up: CatchUp
    columns: dict[str, list[tf.Variable]]
    history: StepHistory
    member: int
    number: int = field(default_factory=lambda: next(_lag_numbers))

    def current_timeline(self) -> Timeline:
        """Returns the table's history, for NumPy's arithmetic. It is good until the next step."""
        return self.history.current(self.member)

    @property
    def fused_columns(self) -> list[list[tf.Variable]]:
        """The columns that the C++ and CUDA kernels take: the stamps, and at most two slots."""
        return [self.columns[name] for name in [STAMPS, *self.catch_up.slots[:2]]]

    @property
    def numbers(self) -> list[float]:
        """The closed form, as `CatchUp::Of` in native/core/shared/catch_up.h reads it."""
        catch_up = self.catch_up
        fading = [catch_up.log_fading(name) for name in catch_up.slots[:2]]
        sizes = [catch_up.window, catch_up.entry_width, len(fading)]
        return [
            MOTIONS.index(catch_up.motion),
            float(catch_up.decays),
            *sizes,
            *np.pad(fading, (0, 2 - len(fading))),
            *np.pad(catch_up.constants, (0, 1 + MOST_NODES - len(catch_up.constants))),
        ]


class LagLink:
    """A table's lasting pointer to the `Lag` of whichever optimizer trains it.

    Attributes:
        rows: The variables of the table's rows.
        holder: An empty variable, which owns the native kernels' copy of the lag.
        index: Tells it from every other link of the process.
    """

    def __init__(self, rows: list[tf.Variable], label: str) -> None:
        """Makes a link to no lag. `label` names the table in a warning."""
        self.rows = rows
        self.label = label
        self.lag: Lag | None = None
        with tf.init_scope(), tf.device(gpus.HOST), _lock:
            self.holder = tf.Variable(tf.zeros(0, tf.uint8), trainable=False)
            numbers = _directory().numpy()
            self.index = len(numbers)
            _directory().assign(np.append(numbers, 0))

    @property
    def number(self) -> int:
        """The number of the lag, or 0 without one."""
        return 0 if self.lag is None else self.lag.number

    @property
    def lag_of_rows(self) -> Lag | None:
        """The lag if it changes the rows, and not only their state."""
        return self.lag if self.lag is not None and self.lag.catch_up.moves_rows else None

    @eagerly()
    def point_to(self, lag: Lag | None) -> None:
        """Sets the lag, also for the traces that exist. `Kernels.link` calls it."""
        self.lag = lag
        with _lock:
            _directory().scatter_update(tf.IndexedSlices(np.array([self.number]), [self.index]))


def has_changed(links: Sequence[LagLink]) -> tf.Tensor:
    """Returns whether, when the trace runs, any link has another lag than it has now."""
    with gpus.on_host():
        found = _directory().sparse_read([link.index for link in links])
        return tf.reduce_any(found != np.array([link.number for link in links]))


def may_have_lag(link: LagLink) -> tf.Tensor:
    """Returns whether, when the trace runs, the link has a lag."""
    with gpus.on_host():
        return _directory().sparse_read(link.index) != 0


def note_step(done: Sequence[tf.Tensor]) -> None:
    """Makes the trace's later uses of any link wait for `done`, the end of an optimizer's step.

    TensorFlow orders the ops that share a variable, but cannot see those behind a link.
    """
    nothing = tf.zeros(0, tf.int64)
    with tf.control_dependencies(done):
        gpus.scatter(_directory(), nothing, nothing)


def after_earlier_steps() -> list[tf.Tensor]:
    """Returns tensors that exist once the steps that the trace has noted so far are done."""
    return [] if tf.executing_eagerly() else [tf.raw_ops.VariableShape(input=_directory().handle)]


def read_present(
    links: Sequence[LagLink],
    traced: Callable[[], list[tf.Tensor]],
    again: Callable[[list[LagLink], list[tf.Tensor]], list[tf.Tensor]],
    inputs: list[tf.Tensor],
) -> list[tf.Tensor]:
    """Returns `traced()`, a float32 matrix for each link, computed with the lags of this moment.

    If the trace later finds other lags, it has Python call `again(links, inputs)` for the same
    results, which is slower. `again` must hold nothing large, since TensorFlow keeps it for ever.
    """
    if tf.executing_eagerly():
        return traced()
    weak_links = [weakref.proxy(link) for link in links]
    traced_numbers = [link.number for link in links]

    def read_eagerly(*values: np.ndarray) -> list[np.ndarray]:
        _warn_of_stale_trace(weak_links, traced_numbers)
        return [rows.numpy() for rows in again(weak_links, list(map(tf.constant, values)))]

    shapes = [(None, link.rows[0].shape[1]) for link in links]
    results = tf.cond(
        has_changed(links),
        lambda: call_python_for_many(read_eagerly, inputs, [tf.float32] * len(links)),
        traced,
    )
    return [tf.ensure_shape(rows, shape) for rows, shape in zip(results, shapes, strict=True)]


def _warn_of_stale_trace(links: Sequence[LagLink], traced_numbers: list[int]) -> None:
    """Warns that a lookup takes the slow way, for the first table whose lag is not the traced."""
    for link, number in zip(links, traced_numbers, strict=True):
        if link.number != number:
            warnings.warn(
                f"{link.label} is read by a function that was traced before the table had its "
                "present optimizer, so each call goes through Python. Trace the function after "
                "optimizer.build(model.trainable_variables), and keep to that one optimizer.",
                stacklevel=1,
            )
            return


@functools.cache
def _directory() -> tf.Variable:
    """Returns the variable that has, for each link of the process, the number of its lag."""
    return host_variable(np.zeros(0, np.int64), (None,))
