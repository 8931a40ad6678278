"""Answering an export's lookups and searches from the tables in its files."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from keras_sharded_emb.dump.encoding import decode
from keras_sharded_emb.dump.export_format import LookupNames, SearchNames
from keras_sharded_emb.dump.manifest import ROWS, SCALE
from keras_sharded_emb.dump.reader import TableReader
from keras_sharded_emb.kernels.interface import Bags, BestRows
from keras_sharded_emb.kernels.portable import top_k
from keras_sharded_emb.kernels.portable.bags import LONGEST_RUN, splits_of
from keras_sharded_emb.kernels.portable.texts import homes_of
from keras_sharded_emb.specs.texts import TEXT


def search(table: TableReader, names: SearchNames, requests: Mapping[str, tf.Tensor]) -> BestRows:
    queries, excluded = requests[names.queries], requests[names.excluded]
    bags = Bags(excluded, splits_of(requests[names.row_lengths]))
    best = top_k.no_rows(queries, names.k, excluded.dtype)
    for ids, values in table.chunks([x for x in (ROWS, SCALE, TEXT) if x in table.table.columns]):
        keys = tf.constant(values[TEXT][:, 0] if TEXT in values else ids, excluded.dtype)
        best = _search_chunk(best, queries, bags, tf.constant(decode(values), tf.float32), keys)
    return best


def _search_chunk(
    best: BestRows, queries: tf.Tensor, excluded: Bags, rows: tf.Tensor, ids: tf.Tensor
) -> BestRows:
    def read(places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(rows, places), tf.gather(ids, places)

    return top_k.search_blocks(best, queries, excluded, tf.size(ids, tf.int64), read)


def pool(table: TableReader, lookup: LookupNames, requests: Mapping[str, tf.Tensor]) -> tf.Tensor:
    ids, lengths, weights = (
        np.asarray(requests[name]) for name in (lookup.ids, lookup.row_lengths, lookup.weights)
    )
    if table.table.has_texts:
        rows = table.read_texts(ids, homes_of(requests[lookup.ids]).numpy())
    else:
        rows = table.read(ids)
    rows = rows.astype(np.float32, copy=False)
    if (weights != 1).any():
        rows = rows * weights[:, None]
    if (lengths == 1).all():
        return tf.convert_to_tensor(rows)
    bags = np.repeat(np.arange(len(lengths)), lengths)
    rows = rows.astype(np.float64) if lengths.max() > LONGEST_RUN else rows
    sums = tf.raw_ops.UnsortedSegmentSum(data=rows, segment_ids=bags, num_segments=len(lengths))
    return tf.cast(sums, tf.float32)
