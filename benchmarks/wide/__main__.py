"""Times every public operation beside a peer or a floor, and sorts them by the gap.

The gap is our time over the peer's, so above 1 we are slower. A floor does only the part of the job
that cannot be avoided, such as a plain write of the bytes.

python -m benchmarks.wide
python -m benchmarks.wide 'rows\\.|read_csv' --size large
"""

import argparse
import gc
import re
import sys
import traceback

from benchmarks.harness.environments import REPOSITORY
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import describe_machine
from benchmarks.harness.workers import Pool, open_pool
from benchmarks.wide.cases import Case, all_cases
from benchmarks.wide.coverage import coverage_problems
from benchmarks.wide.timing import Timing

_SIZES = {"small": slice(1), "large": slice(-1, None), "both": slice(None)}
_HEADER = f"{'Gap':>8}  {'Ours, ms':>10}  {'Peer, ms':>10}  {'Case':<34}{'Size':<22}Peer"


def measure(case: Case, size: int, pool: Pool) -> Timing:
    """Runs a case in this process, or on the ranks of a worker."""
    if case.ranks == 1:
        return case.run(size, pool)
    worker = pool.take(Launch(ranks=case.ranks))
    worker.call("build", "wide_case:CaseOnRanks", {"name": case.name})
    timing = Timing(*worker.call("run", size)[0])
    pool.give_back(worker)
    return timing


def describe(case: Case, size: int, timing: Timing) -> str:
    times = f"{timing.gap:8.2f}  {timing.ours * 1e3:10.3f}  {timing.peer * 1e3:10.3f}"
    return f"{times}  {case.name:<34}{f'{size:,} {case.unit}':<22}{case.peer}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression for a case or a public name"
    )
    parser.add_argument("--size", choices=_SIZES, default="both")
    flags = parser.parse_args()
    cases = all_cases().values()
    problems = coverage_problems(cases)
    chosen = [
        (case, size)
        for case in cases
        if any(re.search(flags.pattern, name) for name in (case.name, *case.covers))
        for size in case.sizes[_SIZES[flags.size]]
    ]
    if not chosen:
        parser.error(f"No case matches {flags.pattern!r}.")

    gaps = {}
    with open_pool(REPOSITORY / "build" / "benchmark" / "logs" / "wide") as pool:
        for case, size in chosen:
            try:
                timing = measure(case, size, pool)
            except Exception:
                traceback.print_exc()
                problems.append(f"{case.name} failed at {size:,} {case.unit}.")
                continue
            line = describe(case, size, timing)
            gaps[line] = timing.gap
            print(line, file=sys.stderr)
            # Tables are freed only by a collection.
            gc.collect()
    lines = sorted(gaps, key=gaps.__getitem__, reverse=True)
    print(describe_machine(), _HEADER, *lines, *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
