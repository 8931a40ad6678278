"""Times a step on a table's single rows and their group means, beside one on the rows alone."""

from benchmarks.harness.heats import Entry
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Verdict, make_parser, open_session, print_heat
from benchmarks.workloads import scaled

_SIZES = {"rows": 40_000, "groups": 30_000, "groups_per_batch": 2_000, "batch_size": 35_000}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), default=[1, 2])
    flags = parser.parse_args()
    options = {name: scaled(size, flags.scale) for name, size in _SIZES.items()}
    options.update(width=50, largest_group=min(10, options["rows"]))
    verdicts, heats = [], {}
    with open_session("groups", flags) as session:
        for ranks in flags.ranks:
            entry = Entry("our_groups:Groups", Launch(ranks=ranks), options)
            heat = heats[ranks] = session.track.run(
                {"rows": entry.using(both_paths=False), "both": entry.using(both_paths=True)}
            )
            print_heat(f"{ranks} rank(s)", heat)
            claim = f"Time of both paths over the single rows, on {ranks} rank(s)"
            verdicts.append(Verdict(claim, heat["both"].median / heat["rows"].median, at_most=2))
        session.finish(verdicts, heats)


if __name__ == "__main__":
    main()
