"""The cross-entropy of a softmax over a table's rows."""

import functools
import math
import numbers
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf
from typing_extensions import Unpack

from keras_sharded_emb.analysis.regions import declared
from keras_sharded_emb.compat.conventions import mask_of, with_mask
from keras_sharded_emb.distributed.errors import require
from keras_sharded_emb.embedding.layers.arguments import LayerOptions
from keras_sharded_emb.embedding.layers.base import Presence
from keras_sharded_emb.embedding.layers.batch_axis import scored
from keras_sharded_emb.embedding.layers.borrowing import BorrowedTable
from keras_sharded_emb.embedding.lookup import leader, running_step
from keras_sharded_emb.embedding.lookup.inputs import AnyTensor, check_id_type, presence, widened
from keras_sharded_emb.embedding.lookup.interception import UNEXPORTABLE_OP, Lookup, interceptor
from keras_sharded_emb.embedding.lookup.padding import as_dense_values
from keras_sharded_emb.embedding.retrieval import negatives
from keras_sharded_emb.embedding.retrieval.base import ScoringLayer
from keras_sharded_emb.embedding.retrieval.exchange import JoinedQueries
from keras_sharded_emb.embedding.retrieval.sampling import Sample, draw
from keras_sharded_emb.embedding.tables.scans import Scan
from keras_sharded_emb.kernels.interface import Bags

MOST_NEGATIVES = 1 << 24


@keras.saving.register_keras_serializable("keras_sharded_emb")
class SoftmaxLoss(ScoringLayer):
    """Computes each query's cross-entropy, with its dot products with a table's rows as logits.

    Every rank must make the layer, and every rank must call it on data. Make its result an output
    of the model, and compile with `PrecomputedLoss`. An export cannot return it.

    In training, a dynamic table creates its targets' rows, and a target without a row counts as
    zeros. Admission, eviction and `embeddings_regularizer` count the targets and not the negatives.
    The padding's row counts as a negative, as it does in a stock softmax.

    With `negatives=None` every row has a gradient, which is made and applied a block at a time. It
    is held whole if the step runs eagerly, if your own code reads or changes it, with
    `gradient_accumulation_steps`, and for a replicated table on several ranks.

    Args:
        embedding: The table: a `ShardedEmbedding`, a `DynamicEmbedding` or
            `collection.tables[name]`.
        negatives: The rows that compete with the target. None takes every row, and `"batch"` the
            distinct targets of all ranks. A number draws that many distinct rows for each step, all
            equally likely, and weighs them so that they stand for the whole table. A target is
            never its own negative.
        temperature: Divides the logits.
        seed: Fixes the drawn rows. By default the table's seed does. A draw depends only on the
            seed and on the number of training steps so far, which a checkpoint holds, so it is the
            same on any number of ranks. `evaluate` draws too, but does not advance that count.
        **kwargs: `name` and `dtype`, as for any Keras layer.

    Raises:
        TypeError: If `embedding` is of another kind.
        ValueError: If `negatives` is not None, `"batch"` or an integer from 1 to 2**24, or
            `temperature` is not positive and finite.

    Example:

    ```python
    items = kse.ShardedEmbedding(1000, 16, combiner="mean")
    history, target = keras.Input((3,), dtype="int64"), keras.Input((), dtype="int64")
    losses = kse.SoftmaxLoss(items, negatives=100)(items(history), target)
    model = kse.distribute(keras.Model([history, target], losses))
    model.compile("adagrad", kse.PrecomputedLoss())
    ```
    """

    negatives: int | Literal["batch"] | None
    temperature: float
    seed: int | None
    draws: keras.Variable

    def __init__(
        self,
        embedding: BorrowedTable,
        *,
        negatives: int | Literal["batch"] | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        is_count = isinstance(negatives, numbers.Integral) and not isinstance(negatives, bool)
        if is_count:
            is_valid = 0 < int(negatives or 0) <= MOST_NEGATIVES
        else:
            is_valid = negatives in (None, "batch")
        if not is_valid:
            raise ValueError(
                f'negatives is {negatives!r}. Use None, "batch" or a whole number from 1 to '
                f"{MOST_NEGATIVES:,}."
            )
        if not (isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf):
            raise ValueError(
                f"temperature is {temperature!r}. Use a positive number. To learn it, divide the "
                "queries by a weight of your own."
            )
        super().__init__(embedding, **kwargs)
        self.negatives = int(negatives or 0) if is_count else negatives
        self.temperature = float(temperature)
        self.seed = None if seed is None else int(seed)
        if is_count:
            # The seed and the number of draws so far. They are a weight, so that the ranks agree
            # on them and a checkpoint holds them.
            first = np.array([self.local_table.spec.seed if seed is None else seed, 0], np.int64)
            self.draws = self.add_weight(
                (2,), lambda *_, **__: first, "int64", trainable=False, name="draws"
            )

    @tf.autograph.experimental.do_not_convert
    def __call__(self, queries: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls the layer. In a functional model it also attaches the losses' mask."""
        queries, ids = self._as_tensors(queries, ids)
        losses = super().__call__(queries, ids, *args, **kwargs)
        if isinstance(queries, keras.KerasTensor):
            self._attach_symbolic_mask(losses, kwargs.get("mask", mask_of(queries)), ids)
        return losses

    def _attach_symbolic_mask(
        self,
        losses: keras.KerasTensor,
        query_mask: keras.KerasTensor | None,
        ids: keras.KerasTensor,
    ) -> None:
        """Masks the losses of masked queries and of padding or missing ids.

        `compute_mask` cannot, since it sees only the first argument.
        """
        masks = [] if query_mask is None else [query_mask]
        for padding in self.embedding.padding_ids(self.local_table):
            masks.append(Presence(padding)(ids))
        if ids.sparse or getattr(ids, "ragged", False):
            masks.append(Presence(None)(ids))
        for mask in masks:
            if mask.ndim > losses.ndim:
                mask = keras.ops.squeeze(mask, -1)
            earlier = mask_of(losses)
            with_mask(losses, mask if earlier is None else earlier & mask)

    def call(
        self,
        queries: tf.Tensor,
        ids: AnyTensor,
        probabilities: AnyTensor | None = None,
        mask: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        """Returns each query's loss.

        Args:
            queries: A dense tensor of floats, `(batch, ..., output_dim)`.
            ids: Each query's target, `(batch, ...)`: dense, ragged or sparse.
            probabilities: With `negatives="batch"`, how often each example's target is a target,
                shaped as `ids`. Counts do as well. Their logarithm is taken off its logits, so
                that a popular item is not punished for being in many batches.
            mask: Which queries count, in place of their own Keras mask.
            training: Whether this is training. Only then does a dynamic table create rows.

        Returns:
            The losses, float32 `(batch, ...)`. A masked query, or an id that is the table's
                padding, gives 0 and is masked.

        Raises:
            TypeError: If the queries are not dense floats, or the ids' type does not fit the table.
            ValueError: If the shapes do not fit, or `probabilities` comes with other negatives.
                In training or on several ranks, also inside `tf.cond` or `tf.while_loop`.
        """
        self._check_arguments(queries, ids, probabilities)
        given = [queries, ids, probabilities, mask_of(queries) if mask is None else mask]
        compute = functools.partial(self._masked_losses, training, *given)
        # `declared` tells the batch-axis analysis that a loss stays at its example's position.
        return with_mask(*declared(scored(self.local_table), given, compute, acts=True))

    def _masked_losses(
        self,
        training: bool | None,
        queries: tf.Tensor,
        ids: AnyTensor,
        probabilities: AnyTensor | None,
        mask: tf.Tensor | None,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the losses, and their mask if any. Masked queries are not scored, and give 0."""
        flat = self._flat_queries(queries, self._needs_all_ranks)
        masks = []
        if mask is not None:
            masks.append(tf.cast(mask, tf.bool))
        if not isinstance(ids, tf.Tensor):
            masks.append(presence(ids, None))
        ids = self._one_per_query("ids", widened(as_dense_values(ids)), queries)
        if self.embedding.padding_ids(self.local_table):
            masks.append(self._is_no_padding(ids))
        inputs = [flat / self.temperature, tf.reshape(ids, (-1,))]
        if probabilities is not None:
            dense = self._one_per_query("probabilities", as_dense_values(probabilities), queries)
            inputs.append(tf.reshape(tf.cast(dense, tf.float32), (-1,)))
        if masks:
            mask = tf.reduce_all(
                [self._one_per_query("a mask", part, queries) for part in masks], 0
            )
            kept = tf.where(tf.reshape(mask, (-1,)))
            losses = self._cross_entropies(
                training, *(tf.gather_nd(tensor, kept) for tensor in inputs)
            )
            losses = tf.scatter_nd(kept, losses, tf.size(ids, tf.int64)[None])
        else:
            losses = self._cross_entropies(training, *inputs)
        losses = tf.ensure_shape(tf.reshape(losses, tf.shape(ids)), queries.shape[:-1])
        if not masks:
            return losses, None
        return losses, tf.ensure_shape(mask, losses.shape)

    def compute_output_spec(
        self,
        queries: keras.KerasTensor,
        ids: keras.KerasTensor,
        probabilities: keras.KerasTensor | None = None,
        mask: keras.KerasTensor | None = None,
        training: bool | None = None,
    ) -> keras.KerasTensor:
        self._check_arguments(queries, ids, probabilities)
        return keras.KerasTensor(queries.shape[:-1], "float32")

    def compute_mask(self, queries: tf.Tensor, previous_mask: tf.Tensor | None = None) -> None:
        """Returns None, since the mask depends on the ids too: `call` and `__call__` attach it."""
        return None

    def get_config(self) -> dict[str, Any]:
        own = {"negatives": self.negatives, "temperature": self.temperature, "seed": self.seed}
        return {**super().get_config(), **own}

    @property
    def _needs_all_ranks(self) -> bool:
        """Whether a call is collective: the rows, or the batch's targets, are on several ranks."""
        return self.local_table.is_remote or (
            self.negatives == "batch" and self.local_table.job.size > 1
        )

    def _check_arguments(
        self, queries: tf.Tensor, ids: AnyTensor, probabilities: AnyTensor | None
    ) -> None:
        """Raises if the arguments are swapped, or their types or static shapes do not fit."""
        if (
            tf.as_dtype(ids.dtype).is_floating
            and len(ids.shape) >= len(queries.shape)
            and ids.shape[-1] != 1
        ):
            raise TypeError(
                f"{self.label} takes (queries, ids), in that order. It is a layer and no loss for "
                "`compile`: make its result an output, and compile with kse.PrecomputedLoss()."
            )
        self._check_queries(queries)
        check_id_type(ids.dtype, self.label, self.local_table.has_string_keys)
        shape = tf.TensorShape(ids.shape)
        wanted = tf.TensorShape(queries.shape[:-1])
        if not (shape.is_compatible_with(wanted) or shape.is_compatible_with([*wanted, 1])):
            raise ValueError(
                _shape_message(self.label, "ids", str(tuple(ids.shape)), str(tuple(queries.shape)))
            )
        if probabilities is not None and self.negatives != "batch":
            raise ValueError(
                f'{self.label} got probabilities, which are for negatives="batch". Other negatives '
                "need no correction from you."
            )

    def _one_per_query(self, what: str, values: tf.Tensor, queries: tf.Tensor) -> tf.Tensor:
        """Returns `values` in the shape of the queries without their last axis.

        Like Keras, it drops a last axis of 1. Any other shape fails, with `what` in the message.
        """
        given = tf.shape(values)
        wanted = tf.shape(queries)
        fits = tf.constant(False)
        if values.shape.rank in (queries.shape.rank - 1, queries.shape.rank):
            fits = tf.reduce_all(
                tf.equal(given, tf.concat([wanted[:-1], [1]], 0)[: len(values.shape)])
            )
        # A rank without examples may have other lengths.
        fits |= tf.equal(tf.size(values) + tf.size(queries), 0)
        if interceptor.get() is not None:
            return tf.reshape(values, wanted[:-1])

        # TensorFlow can often prove that they fit, and would log a warning about a dead branch.
        # An assertion has no branch.
        message = _shape_message(self.label, what, _as_text(given), _as_text(wanted))
        with tf.control_dependencies([require(fits, message)]):
            return tf.reshape(values, wanted[:-1])

    def _cross_entropies(self, training: bool | None, *inputs: tf.Tensor) -> tf.Tensor:
        """Returns each query's cross-entropy. `inputs` are those of `_local_cross_entropies`.

        In a joined step, where every rank has the whole batch, rank 0 computes them for all.
        """
        if not (self._needs_all_ranks and leader.needs_leader()):
            return self._local_cross_entropies(training, *inputs)
        job = self.local_table.job
        with leader.on_leader():
            joined = [leader.to_leader(job, tensor) for tensor in inputs]
            losses = self._local_cross_entropies(training, *joined)
        return leader.from_leader(job, [losses], [tf.size(inputs[1])])[0]

    def _local_cross_entropies(
        self,
        training: bool | None,
        queries: tf.Tensor,
        ids: tf.Tensor,
        probabilities: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Returns the cross-entropy of each row of `queries` for its target in `ids`."""
        lookup = Lookup(None, self.local_table, Bags(ids))
        (vectors,) = self.embedding.look_up([lookup], training, is_exact=True)
        logits = tf.reduce_sum(queries * vectors, 1)
        if interceptor.get() is not None:
            # An export cannot compute this loss, and finds it by the op's name.
            return tf.multiply(logits, math.nan, name=UNEXPORTABLE_OP)
        # Without a flag, a custom loop may still be training.
        is_training = running_step.is_training(training)
        is_training |= training is None and not running_step.in_step()
        if self.negatives == "batch":
            peak, log_total = negatives.in_batch(
                self.local_table, queries, ids, vectors, probabilities, self.label
            )
        else:
            sampler = None if self.negatives is None else functools.partial(self._draw, is_training)
            peak, log_total = negatives.in_table(
                self.local_table, self._is_table_trainable, queries, ids, sampler, is_training
            )
        # `peak + log_total` is the log of the summed exponentials of the other rows' logits.
        return tf.nn.softplus((peak - logits) + log_total)

    def _draw(self, is_training: bool, scan: Scan, joined: JoinedQueries) -> Sample:
        """Draws this step's negatives. Only training moves on to a new draw."""
        sample = draw(scan, joined, int(self.negatives or 0), *tf.unstack(self.draws.value))
        if is_training:
            self.draws.assign_add([0, 1])
        return sample


def _as_text(shape: tf.Tensor) -> tf.Tensor:
    """Returns a shape as a string such as "(2, 3)"."""
    return "(" + tf.strings.reduce_join(tf.strings.as_string(shape), separator=", ") + ")"


def _shape_message(
    label: str, what: str, shape: str | tf.Tensor, queries_shape: str | tf.Tensor
) -> str | tf.Tensor:
    return (
        f"{label} got {what} of shape "
        + shape
        + " for queries of shape "
        + queries_shape
        + ". Give one for each query."
    )
