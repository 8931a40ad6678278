"""A model's summary, with whole tables in place of this rank's shards."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_sharded_emb.distributed import job
from keras_sharded_emb.layers.census import known_rows
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.layers.variables import shown_whole
from keras_sharded_emb.tables.plan import format_bytes
from keras_sharded_emb.text import show


def summarize(
    model: keras.Model,
    keras_summary: Callable[..., None],
    line_length: int | None = None,
    positions: Any = None,
    print_fn: Callable[[str], Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Rank 0 prints. It is not collective, since programs often call it on that rank alone."""
    if job.rank() != 0 and print_fn is None:
        return
    stores = named_stores(model)
    counts = {store: known_rows(store) for store in stores.values()}
    with shown_whole({store: rows for store, (rows, _) in counts.items()}):
        keras_summary(line_length, positions, print_fn, *args, **kwargs)
    for store in stores.values():
        (rows, is_exact), columns = counts[store], store.columns().values()
        row_bytes = sum(column.width * np.dtype(column.dtype).itemsize for column in columns)
        (print_fn or show)(
            f" {store.label}: {'' if is_exact else 'about '}{rows:,} rows of "
            f"{store.output_dim}, {format_bytes(4 * rows * store.output_dim)}; "
            f"{format_bytes(rows * row_bytes)} with their state"
        )
