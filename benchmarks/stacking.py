"""Times a DLRM with `output="stack"` and `DotInteraction`, against stock layers at another commit.

Each is a step of `fit` in one process, with tables of 1,000,000 rows and Adagrad.
"""

from typing import NamedTuple

from benchmarks import workloads
from benchmarks.contenders.dlrm import BOTTOM_LAYERS, TOP_LAYERS
from benchmarks.harness.environments import extract_package
from benchmarks.harness.heats import Entry
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Verdict, make_parser, open_session, print_heat


class Shape(NamedTuple):
    features: int
    width: int
    batch_size: int
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    at_least: float | None = None


_SHAPES = {
    "example": Shape(26, 16, 2_048, (64,), (128, 64, 1), 1.4),
    "large-mlps": Shape(26, 16, 2_048, BOTTOM_LAYERS, TOP_LAYERS, 1.4),
    "many-narrow": Shape(45, 10, 1_000, (100,), (200, 80, 1)),
    "few-wide": Shape(7, 72, 3_000, (100,), (200, 80, 1)),
}


def main() -> None:
    parser = make_parser(__doc__)
    names = list(_SHAPES)
    parser.add_argument(
        "--models", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--against", default="bc3569b", metavar="COMMIT", help="the earlier commit to compare with"
    )
    flags = parser.parse_args()
    verdicts = []
    heats = {}
    with open_session("stacking", flags) as session:
        checkout = session.scratch / "earlier"
        extract_package(flags.against, checkout)
        for name in flags.models:
            shape = _SHAPES[name]
            rows = workloads.scaled(1_000_000, flags.scale)
            tables = [
                workloads.TableShape(f"table_{index}", rows, shape.width, power_law=True)
                for index in range(shape.features)
            ]
            batches = workloads.generate(tables, workloads.scaled(shape.batch_size, flags.scale))
            options = {
                "workload": session.share(name, batches),
                "bottom": shape.bottom,
                "top": shape.top,
            }
            earlier = Entry("our_dlrm:UnstackedDlrm", Launch(checkout=checkout))
            entries = {"stacked": Entry("our_dlrm:OurDlrm"), flags.against: earlier}
            heat = session.track.run({key: each.using(**options) for key, each in entries.items()})
            print_heat(name, heat)
            heats[name] = heat
            ratio = heat[flags.against].median / heat["stacked"].median
            claim = f"{name}: time of {flags.against} over the stacked model"
            verdicts.append(Verdict(claim, ratio, at_least=shape.at_least))
        session.finish(verdicts, heats)


if __name__ == "__main__":
    main()
