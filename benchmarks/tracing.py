"""Times the tracing of a training step on 1,000 tables of one width, each split by rows."""

import argparse
import statistics
from pathlib import Path

from benchmarks.harness.environments import REPOSITORY
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Session, Verdict, make_parser, open_session
from benchmarks.harness.workers import Worker
from benchmarks.workloads import TableShape, generate, scaled

_FACTORY = "our_tracing:Tracing"
_TABLES, _WARM_UP_TABLES = 1_000, 4
_ROWS, _WIDTH, _BATCH_SIZE = 1_000, 16, 64


def _checkout(text: str) -> Path:
    if not Path(text, "keras_sharded_emb", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(
            f"{text} has no keras_sharded_emb. Give a checkout's root."
        )
    return Path(text).resolve()


def _share(session: Session, count: int) -> str:
    tables = [TableShape(f"table_{index}", _ROWS, _WIDTH) for index in range(count)]
    return session.share(str(count), generate(tables, _BATCH_SIZE))


def _trace(worker: Worker, workload: str, check: bool) -> float:
    """The slowest rank's seconds, on new layers so that nothing is left of an earlier trace."""
    package = (worker.launch.checkout or REPOSITORY) / "keras_sharded_emb"
    worker.call("build", _FACTORY, {"workload": workload, "package": str(package)})
    seconds: float = max(worker.call("trace"))
    if check:
        worker.call("check")
    worker.call("release")
    return seconds


def _take_turns(
    session: Session, launches: dict[str, Launch], count: int
) -> dict[str, list[float]]:
    """The heats' warm-up would repeat the trace a dozen times, so this has its own rounds."""
    workers = {name: session.pool.take(launch) for name, launch in launches.items()}
    few, many = _share(session, _WARM_UP_TABLES), _share(session, count)
    for worker in workers.values():
        # A process's first trace also imports modules and loads the kernels.
        _trace(worker, few, check=True)
    seconds: dict[str, list[float]] = {name: [] for name in workers}
    order = list(workers)
    for number in range(session.flags.rounds):
        for name in order:
            seconds[name].append(_trace(workers[name], many, check=number == 0))
        order.reverse()
    for worker in workers.values():
        session.pool.discard(worker)
    return seconds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), default=[1, 2])
    parser.add_argument(
        "--against", type=_checkout, metavar="FOLDER", help="another checkout to compare with"
    )
    parser.set_defaults(rounds=2)
    flags = parser.parse_args()
    count = scaled(_TABLES, flags.scale)
    checkouts = {"this checkout": None, **({"the other": flags.against} if flags.against else {})}
    verdicts, heats = [], {}
    with open_session("tracing", flags) as session:
        for ranks in flags.ranks:
            launches = {
                name: Launch(ranks=ranks, checkout=each) for name, each in checkouts.items()
            }
            heats[ranks] = _take_turns(session, launches, count)
            medians = {name: statistics.median(each) for name, each in heats[ranks].items()}
            where = f"{count:,} tables on {ranks} rank(s)"
            times = ", ".join(f"{name} {seconds:.2f}" for name, seconds in medians.items())
            print(f"{where}, seconds to trace: {times}", flush=True)
            if flags.against:
                claim = f"Time to trace {where}, over that of {flags.against}"
                ratio = medians["this checkout"] / medians["the other"]
                verdicts.append(Verdict(claim, ratio, at_most=0.2))
        session.finish(verdicts, heats)


if __name__ == "__main__":
    main()
