"""The list of checks, and running them."""

import time
from collections.abc import Callable

from benchmarks.gpu import check_index, check_memory, check_routes, check_sums, check_updates
from benchmarks.gpu.core import Core
from benchmarks.gpu.interface import FUNCTIONS
from benchmarks.gpu.trial import NoRoom, Trial, require

# The ids in a case. Even the small size is more than CUB sorts in one block of threads.
FULL = 100_000
SMALL = 6_000

CHECKS: list[Callable[[Trial], None]] = [
    check_memory.copies,
    check_memory.refusals,
    check_memory.initial_rows,
    check_sums.pooling,
    check_sums.merging,
    check_sums.long_runs,
    check_sums.many_lookups,
    check_sums.stray_addresses,
    check_updates.rules,
    check_updates.small_float16,
    check_updates.non_finite_rows,
    check_updates.many_non_finite,
    check_routes.routes,
    check_routes.bad_ids,
    check_index.scattered_keys,
    check_index.colliding_keys,
    check_index.full_index,
    check_memory.far_rows,
]


def run(core: Core, size: int, sanitized: bool = False) -> list[str]:
    """Runs every check, prints a line for each, and returns the failures.

    A check runs twice, with different bytes in its scratch memory, and must give the same bits.
    Under a sanitizer it runs once.
    """
    failures = []
    for check in CHECKS:
        # A sanitizer would have to keep track of 8 GiB.
        if sanitized and check is check_memory.far_rows:
            continue
        name = check.__name__.replace("_", " ")
        start = time.monotonic()
        try:
            digests = set()
            # initcheck can only report the reading of scratch that nothing has written.
            for scratch_fill in [None] if sanitized else [0xFF, 0x5A]:
                trial = Trial(core, size, scratch_fill)
                check(trial)
                digests.add(trial.digest.digest())
            require(len(digests) == 1, "a rerun gave other bits")
            outcome = f"ok ({time.monotonic() - start:.1f} s)"
        except NoRoom as reason:
            outcome = f"NOT RUN: {reason}"
        except (AssertionError, RuntimeError, ValueError) as error:
            outcome = f"FAILED: {error}"
            failures.append(f'The check "{name}" failed: {error}')
        print(f"  {name:<16} {outcome}", flush=True)
    if not failures and (unchecked := sorted(FUNCTIONS.keys() - core.called)):
        failures.append(f"No check calls {', '.join(unchecked)}. Add one to checks.py.")
    return failures
