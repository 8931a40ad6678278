"""Concatenates all lookups' requests, in a number of ops that hardly grows with theirs."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from keras_sharded_emb.embedding.lookup.combiners import divisors
from keras_sharded_emb.embedding.lookup.inputs import is_present
from keras_sharded_emb.embedding.lookup.interception import Lookup
from keras_sharded_emb.format.specs.string_keys import MAX_KEY_BYTES, long_key_message
from keras_sharded_emb.kernels.interface import Bags
from keras_sharded_emb.kernels.portable.bags import bag_numbers, splits_of
from keras_sharded_emb.kernels.portable.string_keys import bytes_of, key_hashes_of
from keras_sharded_emb.model_inputs.flat import assert_row_lengths


class Joined(NamedTuple):
    """The concatenated requests of lookups with one type of key, without their padding.

    Attributes:
        lengths: The number of ids in each bag.
        id_counts: The number of ids in each lookup.
        bag_counts: The number of bags in each lookup.
        factors: What each bag's sum is multiplied by, for its combiner. None if all are 1.
    """

    ids: tf.Tensor
    lengths: tf.Tensor
    weights: tf.Tensor
    id_counts: tf.Tensor
    bag_counts: tf.Tensor
    factors: tf.Tensor | None

    def bags(self) -> Bags:
        """Returns the bags of ids, weighted so that plain sums give the lookups' results.

        The weights include `factors`, each bag's multiplier for a mean or sqrtn combiner.
        """
        bags = Bags(self.ids, splits_of(self.lengths), self.weights)
        if self.factors is None:
            return bags
        return bags._replace(weights=self.weights * tf.gather(self.factors, bag_numbers(bags)))

    def split(self, count: int) -> list[tuple[tf.Tensor, ...]]:
        """Returns the ids, bag lengths and weights of each of the `count` lookups.

        The weights include the combiners' factors.
        """
        all_weights = self.bags().weights
        ids = tf.split(self.ids, self.id_counts, num=count)
        lengths = tf.split(self.lengths, self.bag_counts, num=count)
        weights = tf.split(all_weights, self.id_counts, num=count)
        return list(zip(ids, lengths, weights, strict=True))

    def outputs(self) -> list[tf.Tensor]:
        """Returns the signature's output tensors, in the order of `joined_output_names`."""
        if self.ids.dtype == tf.string:
            keys = [key_hashes_of(self.ids), *bytes_of(self.ids)]
        else:
            keys = [self.ids]
        factors = tf.zeros(0) if self.factors is None else self.factors
        return [*keys, self.lengths, self.weights, self.id_counts, self.bag_counts, factors]


def joining_order(lookups: Sequence[Lookup]) -> list[int]:
    """Returns the lookups' indices in the order in which their requests are concatenated.

    They are sorted by type of key, then row width, then how their ids form bags.
    """

    def sort_key(index: int) -> tuple[bool, int, str]:
        lookup = lookups[index]
        return lookup.local_table.has_string_keys, lookup.local_table.output_dim, _bag_form(lookup)

    return sorted(range(len(lookups)), key=sort_key)


def join(lookups: Sequence[Lookup], fed_lengths: Mapping[Hashable, tf.Tensor]) -> Joined:
    """Concatenates the ids and weights of lookups with one type of key, without padding ids.

    Args:
        fed_lengths: The row lengths that the signature takes for each ragged input, by the `ref()`
            of its splits. They are used as they are, and checked here all at once.
    """
    all_ids = [lookup.bags.ids for lookup in lookups]
    id_counts = tf.concat(tf.shape_n(all_ids, tf.int64), 0)
    runs = [
        _bag_lengths(list(run), fed_lengths) for _, run in itertools.groupby(lookups, _bag_form)
    ]
    lengths = tf.concat([run_lengths for run_lengths, _ in runs], 0)
    bag_counts = tf.concat([run_counts for _, run_counts in runs], 0)
    bags = Bags(tf.concat(all_ids, 0), splits_of(lengths))
    if fed_lengths:
        is_valid = tf.reduce_all(
            tf.equal(tf.gather(bags.splits, splits_of(bag_counts)), splits_of(id_counts))
        )
        message = (
            "Row lengths must not be negative, and must add up to the values that they divide."
        )
        assert_row_lengths(lengths, is_valid, message)
    if any(lookup.bags.weights is not None for lookup in lookups):
        all_weights = [_weights_or_ones(lookup.bags) for lookup in lookups]
        bags = bags._replace(weights=tf.concat(all_weights, 0))
    if any(lookup.padding is not None for lookup in lookups):
        bags, id_counts = _without_padding(lookups, bags, id_counts)
    if lookups[0].local_table.has_string_keys:
        _check_key_lengths(lookups, bags.ids, id_counts)
    weights = _weights_or_ones(bags)
    factors = _combiner_factors(lookups, bags, bag_counts)
    return Joined(bags.ids, _lengths_of(bags.splits), weights, id_counts, bag_counts, factors)


def weighted_bags(lookup: Lookup) -> Bags:
    """Returns one lookup's bags of ids, weighted so that plain sums give its results."""
    # Single integer ids without weights or padding are used as they are.
    if (
        _bag_form(lookup) == "single"
        and lookup.bags.weights is None
        and lookup.padding is None
        and not lookup.local_table.has_string_keys
    ):
        return lookup.bags
    return join([lookup], {}).bags()


def _bag_form(lookup: Lookup) -> Literal["matrix", "single", "split"]:
    """Returns how a lookup's ids form bags: as a matrix's rows, one id each, or by row splits."""
    if lookup.matrix is not None:
        return "matrix"
    return "single" if lookup.bags.splits is None else "split"


def _bag_lengths(
    run: list[Lookup], fed: Mapping[Hashable, tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the length of each bag, and each lookup's number of bags, for lookups of one form.

    `fed` has the row lengths that were fed, for the `ref()` of a ragged input's splits.
    """
    if _bag_form(run[0]) == "single":
        counts = tf.concat(tf.shape_n([lookup.bags.ids for lookup in run], tf.int64), 0)
        return tf.ones(tf.reduce_sum(counts, keepdims=True), tf.int64), counts
    if _bag_form(run[0]) == "matrix":
        shapes = tf.stack(tf.shape_n([lookup.matrix for lookup in run], tf.int64))
        counts, widths = tf.unstack(shapes, 2, 1)
        return tf.gather(widths, _repeated_indices(counts)), counts
    all_splits: list[Any] = [lookup.bags.splits for lookup in run]
    lengths = [
        fed[splits.ref()] if splits.ref() in fed else _lengths_of(splits) for splits in all_splits
    ]
    return tf.concat(lengths, 0), tf.concat(tf.shape_n(lengths, tf.int64), 0)


def _without_padding(
    lookups: Sequence[Lookup], bags: Bags, id_counts: tf.Tensor
) -> tuple[Bags, tf.Tensor]:
    """Returns `bags` without each lookup's padding id, and each lookup's new id count.

    `bags` holds the ids of all `lookups` end to end, `id_counts[i]` of them from lookup `i`.
    """
    present = tf.constant(True)
    paddings = [lookup.padding for lookup in lookups if lookup.padding is not None]
    for padding in dict.fromkeys(paddings):
        is_other = _repeated_flags([lookup.padding != padding for lookup in lookups], id_counts)
        present &= is_present(bags.ids, padding) | is_other
    positions = tf.reshape(tf.where(present), (-1,))
    kept_before = splits_of(present)
    weights = None if bags.weights is None else tf.gather(bags.weights, positions)
    kept = Bags(tf.gather(bags.ids, positions), tf.gather(kept_before, bags.splits), weights)
    return kept, _lengths_of(tf.gather(kept_before, splits_of(id_counts)))


def _combiner_factors(
    lookups: Sequence[Lookup], bags: Bags, bag_counts: tf.Tensor
) -> tf.Tensor | None:
    """Returns what each bag's sum is multiplied by for its combiner, or None if all only sum.

    `bags` holds the bags of all `lookups` end to end, `bag_counts[i]` of them from lookup `i`.
    """
    dividing = {lookup.combiner for lookup in lookups if lookup.combiner in ("mean", "sqrtn")}
    if not dividing:
        return None
    bag_divisors = 1.0
    for combiner in sorted(dividing):
        uses_it = _repeated_flags([lookup.combiner == combiner for lookup in lookups], bag_counts)
        bag_divisors = tf.where(uses_it, divisors(bags, combiner), bag_divisors)
    return tf.math.divide_no_nan(1.0, bag_divisors)


def _check_key_lengths(lookups: Sequence[Lookup], keys: tf.Tensor, id_counts: tf.Tensor) -> None:
    """Adds an assertion that no string key is too long. Its message names the key's table."""
    # The extra 0 gives `argmax` something to find in a request without keys.
    lengths = tf.pad(tf.strings.length(keys), [[0, 1]])
    longest = tf.argmax(lengths)
    lookups_before = tf.math.count_nonzero(tf.cumsum(id_counts) <= longest)
    lookup_index = tf.minimum(lookups_before, len(lookups) - 1)
    # Each lookup's message, as the text before and the text after the key's length.
    templates = [
        long_key_message(lookup.local_table.label, "\0").rsplit("\0", 1) for lookup in lookups
    ]
    parts = tf.gather(templates, lookup_index)
    message = tf.strings.join([parts[0], tf.strings.as_string(lengths[longest]), parts[1]])
    tf.raw_ops.Assert(condition=lengths[longest] <= MAX_KEY_BYTES, data=[message])


def _repeated_flags(flags: list[bool], counts: tf.Tensor) -> tf.Tensor:
    """Returns `flags[i]` repeated `counts[i]` times, or a scalar if all flags are the same."""
    if len(set(flags)) == 1:
        return tf.constant(flags[0], tf.bool)
    return tf.gather(tf.constant(flags, tf.bool), _repeated_indices(counts))


def _repeated_indices(counts: tf.Tensor) -> tf.Tensor:
    """Returns each index `i` repeated `counts[i]` times: `[2, 0, 1]` gives `[0, 0, 2]`."""
    splits = splits_of(counts)
    return bag_numbers(Bags(tf.range(splits[-1]), splits))


def _weights_or_ones(bags: Bags) -> tf.Tensor:
    return tf.ones_like(bags.ids, tf.float32) if bags.weights is None else bags.weights


def _lengths_of(splits: tf.Tensor) -> tf.Tensor:
    """Returns the row lengths that these row splits stand for."""
    return splits[1:] - splits[:-1]
