"""Times what exact steps cost in `fit` on two ranks, each with its own data.

Models that keep their examples apart are timed against an earlier commit. A DeepFM that couples
them, by BatchNormalization or by a layer that makes the step joined, is timed against
coupling="local" and checked against one process.
"""

from pathlib import Path

from benchmarks import workloads
from benchmarks.harness.environments import PACKAGE, REPOSITORY, extract_package
from benchmarks.harness.heats import Entry, Measurement
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Session, Verdict, make_parser, open_session, print_heat

_TWO_RANKS = Launch(ranks=2)
_TINY_BATCH_SIZE = 256
# The largest comes first, while no idle workers take up memory.
_SPLIT_MODELS = (
    "dlrm",
    "plain-deepfm",
    "dcn",
    "mmoe",
    "din",
    "transformer",
    "gru",
    "ragged-gru",
    "tiny",
)
# For each model, how its step is kept exact, and the most that this may cost.
_COUPLED_MODELS = {
    "deepfm": ("BatchNormalization over both ranks", 1.2),
    "centred-deepfm": ("a joined step", None),
}

Heat = dict[str, Measurement]


def _entry(session: Session, model: str, launch: Launch) -> Entry:
    scale = session.flags.scale
    if model == "dlrm":
        path = session.share("one-hot", workloads.named("one-hot", scale))
        return Entry("our_dlrm:UnstackedDlrm", launch).using(workload=path)
    if model == "tiny":
        batch_size = workloads.scaled(_TINY_BATCH_SIZE, scale)
        return Entry("our_models:Tiny", launch).using(batch_size=batch_size)
    package = (launch.checkout or REPOSITORY) / PACKAGE
    entry = Entry("our_recommenders:OurRecommender", launch)
    return entry.using(name=model, scale=scale, package=str(package))


def _against_commit(session: Session, model: str, checkout: Path) -> tuple[Heat, Verdict]:
    commit = session.flags.against
    launches = {"this checkout": _TWO_RANKS, commit: Launch(ranks=2, checkout=checkout)}
    heat = session.track.run(
        {name: _entry(session, model, launch) for name, launch in launches.items()}
    )
    claim = f"{model}: time of this checkout over {commit}"
    return heat, _verdict(claim, heat["this checkout"], heat[commit], at_most=1)


def _against_local(session: Session, model: str) -> tuple[Heat, Verdict]:
    entry = _entry(session, model, _TWO_RANKS)
    heat = session.track.run(
        {
            "join": entry,
            "local": entry.using(coupling="local"),
            "1 process": _entry(session, model, Launch()),
        }
    )
    way, at_most = _COUPLED_MODELS[model]
    claim = f'{model}: time of {way} over coupling="local"'
    return heat, _verdict(claim, heat["join"], heat["local"], at_most)


def _verdict(claim: str, timed: Measurement, base: Measurement, at_most: float | None) -> Verdict:
    collectives = (
        f"{timed.collectives_per_step:g} collectives a step against {base.collectives_per_step:g}"
    )
    return Verdict(f"{claim}, with {collectives}", timed.median / base.median, at_most=at_most)


def main() -> None:
    parser = make_parser(__doc__)
    names = [*_SPLIT_MODELS, *_COUPLED_MODELS]
    parser.add_argument(
        "--models", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--against", default="bc3569b", metavar="COMMIT", help="the earlier commit to compare with"
    )
    flags = parser.parse_args()
    chosen = [name for name in names if name in flags.models]
    verdicts = []
    heats = {}
    with open_session("coupling", flags) as session:
        checkout = session.scratch / "earlier"
        if any(model in _SPLIT_MODELS for model in chosen):
            extract_package(flags.against, checkout)
        for model in chosen:
            if model in _SPLIT_MODELS:
                heat, verdict = _against_commit(session, model, checkout)
            else:
                heat, verdict = _against_local(session, model)
            print_heat(model, heat)
            heats[model] = heat
            verdicts.append(verdict)
        session.finish(verdicts, heats)


if __name__ == "__main__":
    main()
