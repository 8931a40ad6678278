"""Times two ranks beside one process, on the same cores and the same global batch."""

import dataclasses
from collections.abc import Callable, Iterator

from benchmarks import workloads
from benchmarks.harness.heats import Entry, Measurement
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Session, Verdict, make_parser, open_session, print_heat

_ALONE, _GLOO, _MPI = "1 process", "2 ranks", "2 ranks over MPI"
_LAUNCHES = {_ALONE: Launch(), _GLOO: Launch(ranks=2), _MPI: Launch(ranks=2, transport="mpi")}
_STEPS_PER_EXECUTION = 16

Heat = dict[str, Measurement]


@dataclasses.dataclass
class _Run:
    session: Session
    heats: dict[str, Heat] = dataclasses.field(default_factory=dict)

    @property
    def jobs(self) -> list[str]:
        return [_GLOO, _MPI] if self.session.flags.mpi else [_GLOO]

    def model(self, factory: str, batch_size: int) -> Entry:
        return Entry(factory).using(
            batch_size=workloads.scaled(batch_size, self.session.flags.scale)
        )

    def time(self, title: str, entries: dict[str, Entry]) -> Heat:
        self.heats[title] = self.session.track.run(entries)
        print_heat(title, self.heats[title])
        return self.heats[title]

    def compare(
        self, title: str, entry: Entry, at_most: float | None, jobs: list[str] | None = None
    ) -> Iterator[Verdict]:
        """The targets are for Gloo."""
        jobs = jobs or self.jobs
        heat = self.time(title, _launched(entry, [_ALONE, *jobs]))
        for job in jobs:
            collectives = heat[job].collectives_per_step
            claim = f"{title}: time of {job} ({collectives:g} collectives a step) over {_ALONE}"
            ratio = heat[job].median / heat[_ALONE].median
            yield Verdict(claim, ratio, at_most=at_most if job == _GLOO else None)


def _launched(entry: Entry, jobs: list[str]) -> dict[str, Entry]:
    return {job: dataclasses.replace(entry, launch=_LAUNCHES[job]) for job in jobs}


def _one_hot(run: _Run) -> Iterator[Verdict]:
    path = run.session.share("one-hot", workloads.named("one-hot", run.session.flags.scale))
    entry = Entry("ours:Collection").using(workload=path)
    # A heat has room for two copies of the tables.
    for job in run.jobs:
        title = "One-hot lookup and update" + (", MPI" if job == _MPI else "")
        yield from run.compare(title, entry, 2, [job])


def _dlrm(run: _Run) -> Iterator[Verdict]:
    for batch_size, at_most in ((256, 1.5), (4_096, 1.3)):
        entry = run.model("our_models:ExampleDlrm", batch_size)
        yield from run.compare(f"DLRM fit, batch {entry.options['batch_size']:,}", entry, at_most)


def _ordinary(run: _Run) -> Iterator[Verdict]:
    yield from run.compare("Ordinary model's fit", run.model("our_models:Ordinary", 500), None)


def _many_features(run: _Run) -> Iterator[Verdict]:
    entry = run.model("our_models:ManyFeatures", 512)
    yield from run.compare("Fit of 40 features, with a callback after each batch", entry, 1.5)


def _tiny(run: _Run) -> Iterator[Verdict]:
    entry = run.model("our_models:Tiny", 256)
    yield from run.compare("Tiny model's fit", entry, 5)
    watched = entry.using(has_batch_callback=True)
    yield from run.compare("Tiny model's fit with a callback after each batch", watched, None)


def _steps_per_execution(run: _Run) -> Iterator[Verdict]:
    single = _launched(run.model("our_models:Tiny", 256), [_ALONE, *run.jobs])
    single["stock Keras"] = run.model("stock_model:StockTiny", 256)
    suffix = f" in groups of {_STEPS_PER_EXECUTION}"
    grouped = {
        name + suffix: entry.using(steps_per_execution=_STEPS_PER_EXECUTION)
        for name, entry in single.items()
    }
    heat = run.time("Tiny model's fit by steps_per_execution", {**single, **grouped})
    for name in single:
        claim = (
            f"Tiny model's fit, {name}: time with steps_per_execution=1 over {_STEPS_PER_EXECUTION}"
        )
        yield Verdict(claim, heat[name].median / heat[name + suffix].median)


# The largest comes first, while no idle workers take up memory.
_CASES: dict[str, Callable[[_Run], Iterator[Verdict]]] = {
    "one-hot": _one_hot,
    "dlrm": _dlrm,
    "ordinary": _ordinary,
    "many-features": _many_features,
    "tiny": _tiny,
    "steps-per-execution": _steps_per_execution,
}


def main() -> None:
    parser = make_parser(__doc__)
    names = list(_CASES)
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument("--mpi", action="store_true", help="also run the two ranks over MPI")
    flags = parser.parse_args()
    with open_session("ranks", flags) as session:
        run = _Run(session)
        verdicts = [each for name in names if name in flags.cases for each in _CASES[name](run)]
        session.finish(verdicts, run.heats)


if __name__ == "__main__":
    main()
