"""How many rows the tables have over all ranks."""

from collections.abc import Collection

from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.tables.store import Store


def count_rows(job: Job, purpose: str, stores: Collection[Store]) -> None:
    """Brings each store's `total_rows` up to date. It is collective."""
    by_rank = job.all_gather_object(purpose, [store.local_rows() for store in stores])
    for store, counts in zip(stores, zip(*by_rank, strict=True), strict=True):
        store.note_total_rows(sum(counts))
