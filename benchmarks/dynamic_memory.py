"""Grows a dynamic table to 10,000,000 rows of width 32, and measures its peak memory."""

import sys

from benchmarks.harness.launch import Launch
from benchmarks.harness.session import GIB, Verdict, make_parser, open_session
from benchmarks.workloads import scaled

_SIX_USERS = [0, 17, 4_096, 31_415_926, 50_000_000, 99_999_999]
_ROWS, _WIDTH, _BATCH_SIZE = 10_000_000, 32, 16_384


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", type=int, choices=(1, 2, 3, 4), default=1)
    flags = parser.parse_args()
    keys = scaled(_ROWS, flags.scale)
    with open_session("dynamic_memory", flags) as session:
        worker = session.pool.take(Launch(ranks=flags.ranks))
        worker.call("build", "our_growth:Growth", {"width": 100})
        few = worker.call("train_on", _SIX_USERS)[0]
        print(f"Trained on {len(_SIX_USERS)} of 100,000,000 users, a table holds {few} rows.")
        worker.call("release")

        worker.call("build", "our_growth:Growth", {"width": _WIDTH})
        rows = worker.call("train_on_new_keys", keys, _BATCH_SIZE)[0]
        print(f"Trained on {keys:,} keys, a table holds {rows:,} rows.")
        used = sum(rank["peak"] - rank["idle"] for rank in worker.call("memory"))
        rows_and_state = keys * _WIDTH * 4 * 2
        claim = (
            f"Peak of {used / GIB:.2f} GiB above the idle process, "
            f"over {rows_and_state / GIB:.2f} GiB of rows and Adagrad state"
        )
        session.finish(
            [Verdict(claim, used / rows_and_state, at_most=1.3)],
            {"ranks": flags.ranks, "rows_for_six_users": few, "rows": rows, "peak_bytes": used},
        )
    if (few, rows) != (len(_SIX_USERS), keys):
        sys.exit("A table does not hold exactly one row for each key that it has seen.")


if __name__ == "__main__":
    main()
