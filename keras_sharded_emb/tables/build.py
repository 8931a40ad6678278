"""From a collection's features to its plan and its stores."""

import hashlib
import json
import random

from keras_sharded_emb import kernels
from keras_sharded_emb.distributed import job
from keras_sharded_emb.distributed.meeting import meet
from keras_sharded_emb.tables.dynamic import DynamicStore
from keras_sharded_emb.tables.fixed import FixedStore
from keras_sharded_emb.tables.memory import check_fit
from keras_sharded_emb.tables.optimizers import rule_for
from keras_sharded_emb.tables.plan import Demand, Plan, make_plan
from keras_sharded_emb.tables.specs import Feature, Table
from keras_sharded_emb.tables.store import Store


def build_stores(
    features: list[Feature], batch_size: int | None = None, memory_budget: int | None = None
) -> tuple[Plan, dict[Table, Store]]:
    tables = list(dict.fromkeys(feature.table for feature in features))
    demands = [_demand(table, features) for table in tables]
    plan = make_plan(demands, job.size(), batch_size, memory_budget)
    partitions = [placed.partition for placed in plan.tables]
    values = [table.output_dim + (_state_width(table) or 0) for table in tables]
    check_fit(list(zip(tables, partitions, values, values, strict=True)))
    # Built before the ranks meet, since one of them may have to compile.
    chosen = kernels.active()
    stores: dict[Table, Store] = {}
    for table, partition, seed in zip(tables, partitions, _seeds(tables), strict=True):
        kind = DynamicStore if table.input_dim is None else FixedStore
        stores[table] = kind(table, partition, chosen, seed)
        stores[table].plan = plan
    return plan, stores


def _state_width(table: Table) -> int | None:
    """None while the optimizer is not known."""
    if not table.trainable:
        return 0
    if table.optimizer is None:
        return None
    slots = rule_for(table.optimizer, table.label).slots()
    return sum(1 if slot.per_row else table.output_dim for slot in slots)


def _demand(table: Table, features: list[Feature]) -> Demand:
    state_width = _state_width(table)
    return Demand(
        table.name or "(unnamed)",
        table.input_dim or table.capacity or 0,
        table.output_dim,
        table.output_dim if state_width is None else state_width,
        tuple(
            (feature.ids_per_bag, feature.combiner is not None)
            for feature in features
            if feature.table is table
        ),
        "hash" if table.input_dim is None else table.partition,
        table.placement,
        table.num_shards,
        may_replicate=table.embeddings_regularizer is None,
    )


def _seeds(tables: list[Table]) -> list[int]:
    """Each table's int64 seed, mixed with its name so that tables with one seed differ."""
    seeds = []
    for table in tables:
        inherited = table.embeddings_initializer.get_config().get("seed")
        seed = table.seed if table.seed is not None else inherited
        seeds.append(seed if isinstance(seed, int) else None)
    if None in seeds:
        # Python's generator is the one that keras.utils.set_random_seed fixes.
        drawn = meet("the constructor of a table with seed=None", random.getrandbits(62))[0]
        seeds = [drawn + place if seed is None else seed for place, seed in enumerate(seeds)]
    digests = [
        hashlib.sha256(json.dumps([seed, table.name]).encode()).digest()
        for seed, table in zip(seeds, tables, strict=True)
    ]
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
