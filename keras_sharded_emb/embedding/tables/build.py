"""From a collection's features to its plan and its local tables."""

import hashlib
import json
import random

from keras_sharded_emb import kernels
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.disk.local_tables import DiskDynamicTable, DiskFixedTable
from keras_sharded_emb.embedding.tables.disk.tier import check_folder
from keras_sharded_emb.embedding.tables.dynamic import DynamicTable
from keras_sharded_emb.embedding.tables.fixed import FixedTable
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.memory import check_fit, register_table
from keras_sharded_emb.embedding.tables.memory_usage import MemoryNeed
from keras_sharded_emb.embedding.tables.optimizer_rules import rule_for
from keras_sharded_emb.embedding.tables.spec import LocalTableSpec
from keras_sharded_emb.embedding.tables.table import Feature, Table
from keras_sharded_emb.format.specs.plan import Demand, Plan, make_plan
from keras_sharded_emb.format.specs.string_keys import STRING
from keras_sharded_emb.kernels.interface import Kernels
from keras_sharded_emb.text import quoted


def build_local_tables(
    job: Job,
    features: list[Feature],
    layer_name: str,
    wire_dtype: str | None = None,
    batch_size: int | None = None,
    memory_budget: int | None = None,
) -> tuple[Plan, dict[Table, LocalTable]]:
    """Plans where the features' tables go, and returns the plan and this rank's local tables.

    It raises MemoryError before allocating tables that cannot fit. It is collective if a table has
    no seed. `layer_name` stands for a table without a name in errors.
    """
    features_of: dict[Table, list[Feature]] = {}
    for feature in features:
        features_of.setdefault(feature.table, []).append(feature)
    tables = list(features_of)
    demands = [_demand(table, features_of[table]) for table in tables]
    plan = make_plan(demands, job.size, batch_size, memory_budget)
    partitions = {
        table: placed.partition for table, placed in zip(tables, plan.tables, strict=True)
    }
    needs = [
        MemoryNeed(table, partitions[table], _state_width(table) or 0, has_rows=False)
        for table in tables
    ]
    check_fit(job, needs)
    first_on_disk = {table.disk: table for table in reversed(tables) if table.disk is not None}
    for table in first_on_disk.values():
        check_folder(table)
    # Built before any collective, since a rank may have to compile.
    kernel_set = _choose_kernels(tables)

    local_tables: dict[Table, LocalTable] = {}
    for table, seed in zip(tables, _seeds(job, tables), strict=True):
        label = f"Table {quoted(table.name or layer_name)}"
        own_features = features_of[table]
        lookups = [(feature.combiner, feature.padding_id, wire_dtype) for feature in own_features]
        ids_per_example = sum(feature.ids_per_bag for feature in own_features)
        spec = LocalTableSpec(table, partitions[table], plan, seed, label, lookups, ids_per_example)
        local_tables[table] = _local_table_class(table)(spec, job, kernel_set)
        register_table(local_tables[table], _state_width(table) or 0)
    return plan, local_tables


def _choose_kernels(tables: list[Table]) -> Kernels:
    """Returns the one kernel set that can serve all of a layer's tables."""
    on_disk = [table for table in tables if table.disk is not None]
    if on_disk:
        return kernels.for_disk(on_disk[0].label)
    if any(table.host_memory for table in tables):
        return kernels.for_host_memory()
    return kernels.active()


def _local_table_class(table: Table) -> type[LocalTable]:
    """Returns the class for a table that is fixed or dynamic, and in memory or on disk."""
    if table.input_dim is None:
        return DynamicTable if table.disk is None else DiskDynamicTable
    return FixedTable if table.disk is None else DiskFixedTable


def _state_width(table: Table) -> int | None:
    """Returns how many values of optimizer state a row has, or None if `compile` will decide.

    That is so for a table without an optimizer of its own.
    """
    if not table.trainable:
        return 0
    if table.optimizer is None:
        return None
    return rule_for(table.optimizer, table).state_width(table.output_dim)


def _demand(table: Table, features: list[Feature]) -> Demand:
    """Returns what the planner needs to know of a table and the features that read it.

    While the optimizer is not known, its state is taken to be as wide as a row.
    """
    state_width = _state_width(table)
    return Demand(
        table.name or "(unnamed)",
        table.input_dim or table.capacity or 0,
        table.output_dim,
        table.output_dim if state_width is None else state_width,
        tuple((feature.ids_per_bag, feature.combiner is not None) for feature in features),
        "hash" if table.input_dim is None else table.partition,
        table.placement,
        table.num_shards,
        may_replicate=table.embeddings_regularizer is None and table.disk is None,
        dtype=table.storage_dtype,
        disk=table.disk,
        has_string_keys=table.key_dtype == STRING,
    )


def _seeds(job: Job, tables: list[Table]) -> list[int]:
    """Returns each table's int64 seed, mixed with its name so that tables with one seed differ.

    If neither a table nor its initializer has a seed, rank 0 draws one for all ranks.
    """
    seeds = []
    for table in tables:
        inherited = table.embeddings_initializer.get_config().get("seed")
        seed = table.seed if table.seed is not None else inherited
        seeds.append(seed if isinstance(seed, int) else None)
    if None in seeds:
        # Python's generator is the one that keras.utils.set_random_seed fixes.
        own = random.getrandbits(62)
        drawn = job.all_gather_object("the constructor of a table with seed=None", own)[0]
        seeds = [drawn + position if seed is None else seed for position, seed in enumerate(seeds)]
    digests = [
        hashlib.sha256(json.dumps([seed, table.name]).encode()).digest()
        for seed, table in zip(seeds, tables, strict=True)
    ]
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
