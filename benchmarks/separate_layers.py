"""Times a model with a `ShardedEmbedding` for each of 26 tables, beside one with a collection."""

from benchmarks import workloads
from benchmarks.harness.heats import Entry
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Verdict, make_parser, open_session, print_heat

_FACTORIES = {
    "collection": "our_functional:CollectionModel",
    "layers": "our_functional:SeparateLayersModel",
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), default=[1, 2])
    parser.add_argument("--workload", choices=workloads.WORKLOADS, default="one-hot")
    flags = parser.parse_args()
    verdicts, heats = [], {}
    with open_session("separate_layers", flags) as session:
        options = {
            "workload": session.share("tables", workloads.named(flags.workload, flags.scale))
        }
        for ranks in flags.ranks:
            launch = Launch(ranks=ranks)
            heat = heats[ranks] = session.track.run(
                {name: Entry(factory, launch, options) for name, factory in _FACTORIES.items()}
            )
            print_heat(f"{ranks} rank(s)", heat)
            layers, collection = heat["layers"], heat["collection"]
            claim = (
                f"Time of separate layers over a collection, on {ranks} rank(s), with "
                f"{layers.collectives_per_step:g} collectives per step "
                f"against {collection.collectives_per_step:g}"
            )
            at_most = 1.1 if ranks == 2 else None
            verdicts.append(Verdict(claim, layers.median / collection.median, at_most=at_most))
        session.finish(verdicts, heats)


if __name__ == "__main__":
    main()
