"""Trains 100,000,000 x 16 weights on two ranks: peak memory, and a step beside a small one."""

import sys

from benchmarks.harness.heats import Entry
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import GIB, Session, Verdict, make_parser, open_session, print_heat
from benchmarks.harness.workers import WorkerError
from benchmarks.workloads import TableShape, generate, scaled

_LARGE_ROWS, _SMALL_ROWS, _IMPOSSIBLE_ROWS = 100_000_000, 1_000_000, 10**12
_WIDTH, _BATCH_SIZE, _IDS_PER_BAG, _RANKS = 16, 4_096, 20, 2


def _entry(session: Session, rows: int) -> Entry:
    # Uniform ids are the hardest case for a large table: hardly any row is still in a cache.
    table = TableShape("items", rows, _WIDTH, _IDS_PER_BAG, _IDS_PER_BAG)
    path = session.share(str(rows), generate([table], scaled(_BATCH_SIZE, session.flags.scale)))
    return Entry("ours:Collection", Launch(ranks=_RANKS), {"workload": path, "placement": "rows"})


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    large, small = scaled(_LARGE_ROWS, flags.scale), scaled(_SMALL_ROWS, flags.scale)
    with open_session("large_table", flags) as session:
        heat = session.track.run({"large": _entry(session, large), "small": _entry(session, small)})
        print_heat(f"{large:,} and {small:,} rows", heat)

        rows_and_state = large // _RANKS * _WIDTH * 4 * 2
        allowance = 1.1 * rows_and_state + GIB
        verdicts = [
            Verdict(
                f"Rank {rank}'s peak of {peak / GIB:.2f} GiB over its allowance "
                f"(1.1 × {rows_and_state / GIB:.2f} GiB of rows and state + 1 GiB)",
                peak / allowance,
                at_most=1,
            )
            for rank, peak in enumerate(heat["large"].peak_bytes)
        ]
        slowdown = heat["large"].median / heat["small"].median
        verdicts.append(Verdict("Time of the large table over the small", slowdown, at_most=2))
        session.finish(verdicts, heat)

        try:
            session.track.run({"impossible": _entry(session, _IMPOSSIBLE_ROWS)})
        except WorkerError as error:
            if error.kind != "MemoryError":
                raise
            print(f"A table of {_IMPOSSIBLE_ROWS:,} rows is refused:\n{error.message}")
        else:
            sys.exit(f"A table of {_IMPOSSIBLE_ROWS:,} rows was not refused.")


if __name__ == "__main__":
    main()
