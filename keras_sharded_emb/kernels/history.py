"""What an optimizer keeps of its past steps, so that its tables' rows can catch up."""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_sharded_emb.compat import gpus
from keras_sharded_emb.compat.graphs import eagerly
from keras_sharded_emb.format.specs import catch_up
from keras_sharded_emb.format.specs.catch_up import Timeline
from keras_sharded_emb.kernels.closed_forms import ClosedForm

# The least number of steps for which room is made at a time.
SPARE_STEPS = 4096


class StepHistory:
    """The histories of some tables, its *members*, that one optimizer trains by one rule.

    A table that gets no gradient in a step stands still, as a weight does in Keras, so each member
    has a clock of its own. Members that have taken the same steps share a *lane* of entries, and
    usually there is only one. Traces find the lanes as they run, so those may change at any time
    between steps.

    Attributes:
        entries: float64 `(n, entry_width)`. Step `t` of a lane is in row
            `(window + t) * lanes + lane`. The rows before step 0 spare a step the check for them.
        cursors: int64, on the host. The number of lanes, and then each member's newest row.
    """

    def __init__(self, form: ClosedForm, members: int) -> None:
        """Makes the variables, on the current device, with every member at step 0."""
        self._form = form
        self._window = form.catch_up.window
        self._width = form.catch_up.entry_width
        with tf.init_scope():
            empty = tf.zeros((0, self._width), tf.float64)
            self.entries = tf.Variable(empty, shape=(None, self._width), trainable=False)
            with tf.device(gpus.HOST):
                self.cursors = tf.Variable(np.zeros(1 + members, np.int64), trainable=False)
        # Members have the same group if every trace so far advances both or neither.
        self._groups = [0] * members
        # The copies that `array` has made and that are still in use, by their newest row.
        self._copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        # Within `deferring_layout`, the loaded entries that the variables still lack, by member.
        self._loaded: dict[int, np.ndarray] = {}
        self._is_deferring = False
        self._at_step_0 = np.zeros((1, self._width))
        self._lay_out([self._at_step_0] * members)

    # In a step.

    def timeline(self, member: int) -> Timeline:
        """Returns a member's history, for TensorFlow's arithmetic."""
        with gpus.on_host():
            cursors = self.cursors.read_value()
            lanes = cursors[0]
            newest = cursors[1 + member]
            clock = newest // lanes - self._window
            first = newest - clock * lanes
        return Timeline(clock, lambda steps: self.entries.sparse_read(first + steps * lanes))

    def is_full(self, members: Collection[int]) -> tf.Tensor:
        """Returns whether `make_room` must be called before these members advance."""
        with gpus.on_host():
            cursors = self.cursors.read_value()
            last = tf.reduce_max(tf.gather(cursors, _rows_of(members))) + cursors[0]
        return last >= tf.raw_ops.VariableShape(input=self.entries.handle, out_type=tf.int64)[0]

    def advance(self, members: Collection[int], impulse: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
        """Records a step of some members, and returns a tensor that exists once that is done.

        Args:
            impulse: The rule's `impulse` for this step.
            decay: The part of each row that weight decay takes away in this step.
        """
        self._separate(members)
        # The new entry starts from the newest one, and those within the window grow.
        distances = np.arange(-1, self._window)
        with gpus.on_host():
            cursors = self.cursors.read_value()
            lanes = cursors[0]
            newest = tf.unique(tf.gather(cursors, _rows_of(members)))[0][:, None]
            sources = tf.reshape(newest - lanes * np.maximum(distances, 0), (-1,))
            targets = tf.reshape(newest - lanes * distances, (-1,))
        old = tf.reshape(self.entries.sparse_read(sources), (-1, len(distances), self._width))
        gpus.scatter(
            self.entries, targets, tf.reshape(self._grown(old, impulse, decay), (-1, self._width))
        )
        is_member = np.isin(np.arange(1 + len(self._groups)), _rows_of(members))
        written = tf.raw_ops.VariableShape(input=self.entries.handle)
        with tf.control_dependencies([written]), gpus.on_host():
            return self.cursors.assign_add(lanes * is_member.astype(np.int64)).read_value()

    def _grown(self, entries: tf.Tensor, impulse: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
        """Returns each lane's new entry and those within its window, from what they were before."""
        shape = (self._window + 1, self._width)
        is_logarithm = np.zeros(shape)
        is_logarithm[:, 0] = 1
        is_old_weight = 1 - is_logarithm
        is_old_weight[0] = 0
        added = tf.cast(impulse, tf.float64) * np.pad(self._form.weights, ((0, 0), (1, 0)))
        if not self._form.catch_up.decays:
            return entries * (is_logarithm + is_old_weight) + added
        left = tf.maximum(1 - tf.cast(decay, tf.float64), np.float64(1e-30))
        is_new_logarithm = np.zeros(shape)
        is_new_logarithm[0, 0] = 1
        added += tf.math.log(left) * is_new_logarithm
        return entries * (is_logarithm + left * is_old_weight) + added

    # Between steps.

    @eagerly()
    def current(self, member: int) -> Timeline:
        """Returns a member's history, for NumPy's arithmetic. It is good until the next step."""
        if member in self._loaded:
            return Timeline.of(self._loaded[member])
        cursors = self.cursors.numpy()
        lanes = int(cursors[0])
        newest = int(cursors[1 + member])
        clock = newest // lanes - self._window

        @eagerly()
        def entries(steps: np.ndarray) -> np.ndarray:
            return np.asarray(self.entries.sparse_read(newest - (clock - steps) * lanes))

        return Timeline(clock, entries)

    @eagerly()
    def array(self, member: int) -> np.ndarray:
        """Returns a copy of a member's entries, from step 0 on. One lane's members share it."""
        if member in self._loaded:
            return self._loaded[member]
        newest = int(self.cursors.numpy()[1 + member])
        copy = self._copies.get(newest)
        if copy is None:
            clock, entries = self.current(member)
            copy = self._copies[newest] = entries(np.arange(clock + 1))
        return copy

    def load(self, member: int, history: np.ndarray | None) -> None:
        """Replaces a member's entries by a result of `array`, or with None starts it at step 0."""
        if history is None and not self.current(member).clock:
            return
        self._loaded[member] = self._at_step_0 if history is None else history
        if not self._is_deferring:
            self._lay_out(self._arrays())

    @contextlib.contextmanager
    def deferring_layout(self) -> Iterator[None]:
        """Sets the variables once for all the block's calls of `load`. No trace may run in it."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            if self._loaded:
                self._lay_out(self._arrays())

    def make_room(self) -> None:
        """Lengthens the lanes, but not beyond the most steps that a history can have."""
        self._lay_out(self._arrays())

    def _arrays(self) -> list[np.ndarray]:
        return [self.array(member) for member in range(len(self._groups))]

    def _separate(self, members: Collection[int]) -> None:
        """Makes sure that these members never share a lane with any other."""
        labels = [(group, member in members) for member, group in enumerate(self._groups)]
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        if len(numbers) > len(set(self._groups)):
            self._groups = [numbers[label] for label in labels]
            self._lay_out(self._arrays())

    @eagerly()
    def _lay_out(self, histories: Sequence[np.ndarray]) -> None:
        """Sets the variables from each member's entries, with room for more steps."""
        lanes: list[tuple[int, np.ndarray]] = []
        lane_numbers = []
        for group, history in zip(self._groups, histories, strict=True):
            matches = (
                number
                for number, (other_group, other) in enumerate(lanes)
                if other_group == group and (other is history or np.array_equal(other, history))
            )
            lane_numbers.append(next(matches, len(lanes)))
            if lane_numbers[-1] == len(lanes):
                lanes.append((group, history))
        lengths = np.array([len(history) for history in histories])
        longest = int(lengths.max())
        room = min(longest + max(longest // 4, SPARE_STEPS), catch_up.MOST_STEPS + 1)
        entries = np.zeros((self._window + room, len(lanes), self._width))
        for number, (_, history) in enumerate(lanes):
            entries[self._window : self._window + len(history), number] = history
        newest = (self._window + lengths - 1) * len(lanes) + lane_numbers
        self.entries.assign(entries.reshape(-1, self._width))
        self.cursors.assign([len(lanes), *newest])
        self._copies.clear()
        self._loaded.clear()


@contextlib.contextmanager
def loading_together(histories: Iterable[StepHistory]) -> Iterator[None]:
    """Lays out each of some histories once, after the block has loaded any number of members."""
    with contextlib.ExitStack() as stack:
        for history in histories:
            stack.enter_context(history.deferring_layout())
        yield


def _rows_of(members: Collection[int]) -> list[int]:
    """Returns where some members are in `StepHistory.cursors`."""
    return [1 + member for member in members]
