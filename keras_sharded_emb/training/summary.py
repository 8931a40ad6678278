"""A model's summary, with whole tables in place of this rank's shards."""

from collections.abc import Callable
from typing import Any

import keras

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.layers.discovery import named_stores
from keras_sharded_emb.layers.variables import shown_whole
from keras_sharded_emb.specs.layout import ROW_DTYPE
from keras_sharded_emb.specs.plan import format_bytes
from keras_sharded_emb.tables.store import Store
from keras_sharded_emb.text import show


def summarize(
    job: Job,
    model: keras.Model,
    keras_summary: Callable[..., None],
    line_length: int | None = None,
    positions: Any = None,
    print_fn: Callable[[str], Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Rank 0 prints. It is not collective, since programs often call it on that rank alone."""
    if job.rank != 0 and print_fn is None:
        return
    stores = named_stores(model)
    counts = {store: store.total_rows() for store in stores.values()}
    with shown_whole({store: rows for store, (rows, _) in counts.items()}):
        keras_summary(line_length, positions, print_fn, *args, **kwargs)
    for store in stores.values():
        (rows, is_exact), columns = counts[store], store.columns()
        whole = sum(column.row_bytes for column in columns.values())
        dtype = f" {columns['rows'].dtype}".removesuffix(f" {ROW_DTYPE}")
        (print_fn or show)(
            f" {store.label}: {'' if is_exact else 'about '}{rows:,} rows of "
            f"{store.output_dim}{dtype}, {format_bytes(rows * columns['rows'].row_bytes)}; "
            f"{format_bytes(rows * whole)} with their state{_on_disk(store)}"
        )


def _on_disk(store: Store) -> str:
    if (counts := store.disk_counts()) is None:
        return ""
    return (
        f". On disk: this rank caches up to {counts.cache_rows:,} rows, and its file has "
        f"{format_bytes(counts.file_bytes)}"
    )
