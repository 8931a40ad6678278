"""Refusing tables that cannot fit, before any of their rows or state is allocated."""

import threading
import weakref
from collections.abc import Collection, Mapping

import tensorflow as tf

from keras_sharded_emb.compat.collector import free_cycles
from keras_sharded_emb.distributed import limits
from keras_sharded_emb.distributed.job import Job
from keras_sharded_emb.embedding.tables.local_table import LocalTable
from keras_sharded_emb.embedding.tables.memory_usage import MemoryNeed, MemoryUsage
from keras_sharded_emb.format.specs.plan import Plan, format_bytes
from keras_sharded_emb.kernels.rules import Rule

# The local tables that exist, each with the width of the state that its own optimizer will add.
_made: "weakref.WeakKeyDictionary[LocalTable, int]" = weakref.WeakKeyDictionary()
# What each job's tables take together, so that a new table's check need not visit them all. It may
# still count tables that are gone.
_totals: "weakref.WeakKeyDictionary[Job, MemoryUsage]" = weakref.WeakKeyDictionary()
_made_lock = threading.Lock()


def register_table(local_table: LocalTable, state_width: int) -> None:
    """Records a new local table, so that later tables must fit beside it while it lives.

    `state_width` is how many values of state its own optimizer will add to each row.
    """
    with _made_lock:
        _made[local_table] = state_width
        if local_table.job in _totals and _is_on_host(local_table):
            _totals[local_table.job].add(_need_of(local_table, state_width))


def check_state_fits(job: Job, rules: Mapping[LocalTable, Rule]) -> None:
    """Raises MemoryError unless the budgets and the host allow these optimizers' state."""
    widths = {
        local_table: rule.state_width(local_table.output_dim) for local_table, rule in rules.items()
    }
    by_plan: dict[Plan, dict[str, int]] = {}
    for local_table, width in widths.items():
        if local_table.table.name is not None:
            by_plan.setdefault(local_table.spec.plan, {})[local_table.table.name] = width
    for plan, named in by_plan.items():
        plan.check_budget(named)
    needs = [
        MemoryNeed(local_table.table, local_table.partition, width, has_rows=True)
        for local_table, width in widths.items()
    ]
    check_fit(job, needs, instead_of=widths)
    # These tables are about to get their state.
    _forget_total(job)


def check_fit(job: Job, needs: list[MemoryNeed], instead_of: Collection[LocalTable] = ()) -> None:
    """Raises MemoryError unless these tables fit beside the others, under every limit.

    The existing tables in `instead_of` are not counted again, since `needs` stands for them.
    """
    if _shortage(job, needs, instead_of):
        # A model that was let go holds its tables until the cycle collector runs.
        free_cycles()
        _forget_total(job)
        shortage = _shortage(job, needs, instead_of)
        if shortage:
            raise MemoryError(shortage)


def check_room(size: float, subject: str, cure: str, job: Job | None = None) -> None:
    """Raises MemoryError if `size` bytes could never be held: here, or on each rank of `job`.

    The message starts with `subject`, which names what takes the bytes, and ends with `cure`.
    """
    for limit in limits.memory_limits():
        needed = size * (1 if job is None else len(job.host.sharing(limit.group)))
        if needed > limit.total:
            raise MemoryError(
                f"{subject} takes {format_bytes(needed)}, and {limit.label} has "
                f"{format_bytes(limit.total)}. {cure}"
            )


def _shortage(job: Job, needs: list[MemoryNeed], instead_of: Collection[LocalTable]) -> str | None:
    """Returns an error message if `needs` do not fit in the host's memory, and otherwise None.

    Earlier tables are counted and not measured, since some of their memory is yet to be used: a
    cache that has not filled, state that is not built, or the rows of a slower neighbour.
    """
    # Only the host's memory is checked. With a GPU, that leaves the tables that ask for the host.
    all_on_host = any(need.table.disk for need in needs) or not tf.config.get_visible_devices("GPU")
    needs = [need for need in needs if all_on_host or need.table.host_memory]
    if not needs:
        return None
    earlier = _earlier_usage(job, instead_of)
    # The tightest limit is the one to name.
    for limit in sorted(limits.memory_limits(), key=lambda limit: limit.total):
        if shortage := _shortage_under(limit, job, needs, earlier):
            return shortage
    return None


def _earlier_usage(job: Job, instead_of: Collection[LocalTable]) -> MemoryUsage:
    """Returns what the job's existing tables take on the host, but for those in `instead_of`."""
    with _made_lock:
        total = _totals.get(job)
        if total is None or total.ranks != job.host.ranks or instead_of:
            needs = [
                _need_of(local_table, width)
                for local_table, width in _made.items()
                if local_table.job is job
                and local_table not in instead_of
                and _is_on_host(local_table)
            ]
            total = MemoryUsage(job, needs)
        if not instead_of:
            _totals[job] = total
        # Another thread may add to the job's total meanwhile.
        return total.plus([])


def _forget_total(job: Job) -> None:
    """Makes the next check count the job's tables anew."""
    with _made_lock:
        _totals.pop(job, None)


def _is_on_host(local_table: LocalTable) -> bool:
    """Returns whether the table takes the host's memory, and not a GPU's."""
    return (
        local_table.kernels.name == "native"
        or local_table.table.host_memory
        or not tf.config.get_visible_devices("GPU")
    )


def _need_of(local_table: LocalTable, coming_width: int) -> MemoryNeed:
    """Returns an existing table's need. Until it has optimizer state, `coming_width` counts.

    That is the number of state values that its own optimizer will add to each row.
    """
    has_state = local_table.optimizer_name is not None
    width = coming_width
    if has_state:
        storage = local_table.storage
        width = sum(storage.columns[name].width for name in storage.slot_names)
    return MemoryNeed(
        local_table.table, local_table.partition, width, has_rows=True, has_state=has_state
    )


def _shortage_under(
    limit: limits.MemoryLimit, job: Job, needs: list[MemoryNeed], earlier: MemoryUsage
) -> str | None:
    """Returns an error message if `needs` do not fit beside `earlier` under one memory limit.

    All ranks that share the limit count. The message blames a disk's cache or the largest table.
    """
    ranks = job.host.sharing(limit.group)
    process_bytes = job.host.base_bytes(limit.group)
    on_disk = [need for need in needs if need.table.disk is not None]
    total = earlier.plus(needs)
    table_bytes = total.table_bytes(ranks)
    cache_bytes = total.cache_bytes(ranks)
    # The neighbours allocate at the same time, so only this rank's part is held to what is free.
    new_bytes = total.unallocated_bytes
    without_caches = process_bytes + table_bytes
    if without_caches + cache_bytes <= limit.total and new_bytes <= limit.free:
        return None

    for_ranks = f"for {len(ranks)} of {job.size} ranks"
    limit_has = f"{limit.label[0].upper()}{limit.label[1:]} has {format_bytes(limit.total)}"
    besides = ""
    if process_bytes:
        besides = f" The processes themselves take {format_bytes(process_bytes)}."
    only_caches_exceed = without_caches <= limit.total < without_caches + cache_bytes
    if on_disk and only_caches_exceed:
        return (
            f"{on_disk[0].table.label} has too large a cache. The caches and indexes of the tables "
            f"on disk may take {format_bytes(cache_bytes)} on this host, {for_ranks}, and other "
            f"tables take {format_bytes(table_bytes)}.{besides} {limit_has}. Lower cache_bytes, "
            "which is for each rank."
        )
    earlier_bytes = earlier.table_bytes(ranks)
    # The new tables hold no rows in memory yet, so the shortage is not theirs.
    if table_bytes == earlier_bytes:
        return None

    if cache_bytes:
        besides += f" Tables on disk may take {format_bytes(cache_bytes)}: see their cache_bytes."
    made_earlier = ""
    if earlier_bytes:
        made_earlier = f" Those made earlier are {format_bytes(earlier_bytes)} of that."
    get_more = "Run on more hosts"
    if limit.group != limits.MACHINE:
        get_more = "Ask the scheduler or the container for more memory, run on more hosts"
    largest = max(needs, key=lambda need: MemoryUsage(job, [need]).table_bytes(ranks)).table
    return (
        f"{largest.label} ({largest.input_dim:,} x {largest.output_dim}) does not fit. With their "
        f"optimizer state, the tables need {format_bytes(table_bytes)} on this host, {for_ranks}."
        f"{made_earlier}{besides} This rank has yet to allocate {format_bytes(new_bytes)}. "
        f"{limit_has}, of which {format_bytes(limit.free)} is free. {get_more}, use fewer or "
        'narrower rows, use RowWiseAdagrad, SGD or storage_dtype="bfloat16", use DynamicEmbedding '
        "to hold only the rows in use, or keep them in files with "
        "disk=kse.Disk(folder, cache_bytes)."
    )
