"""Times this library beside FBGEMM, TorchRec, PyTorch, TFRA and stock Keras.

A step is a sum lookup, its backward pass and an Adagrad update, on the same batches and cores.
The peers are installed under build/peers on first use. A full run needs about 20 GiB of memory.
"""

import sys
import time

from benchmarks import report, workloads
from benchmarks.harness.environments import python_for
from benchmarks.harness.session import describe_machine, make_parser, open_session, print_heat
from benchmarks.harness.workers import WorkerError
from benchmarks.lineup import CONTENDERS, Results, judge, plan_heats


def main() -> None:
    parser = make_parser(__doc__)
    for flag, names in (("--workloads", workloads.WORKLOADS), ("--contenders", list(CONTENDERS))):
        parser.add_argument(
            flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
        )
    flags = parser.parse_args()
    plan = {
        name: heats for name in flags.workloads if (heats := plan_heats(name, flags.contenders))
    }
    if not plan:
        parser.error("None of these contenders runs on these workloads.")
    for name in {name for heats in plan.values() for heat in heats for name in heat}:
        python_for(CONTENDERS[name].entry.launch.environment)

    start = time.monotonic()
    results: Results = {workload: [] for workload in plan}
    failures = []
    with open_session("compare", flags) as session:
        for workload, heats in plan.items():
            path = session.share(workload, workloads.named(workload, flags.scale))
            for heat in heats:
                entries = {name: CONTENDERS[name].entry.using(workload=path) for name in heat}
                try:
                    measurements = session.track.run(entries)
                except WorkerError as error:
                    failures.append(f"{workload}, {' and '.join(heat)}: {error}")
                    print(failures[-1], file=sys.stderr)
                    session.track.abandon()
                else:
                    results[workload].append(measurements)
                    print_heat(f"[{time.monotonic() - start:3.0f} s] {workload}", measurements)

        verdicts = judge(results)
        setting = f"Measured on {describe_machine()}."
        if flags.scale != 1:
            setting += f" A trial run at {flags.scale:g} of the sizes."
        (flags.out / "compare.md").write_text(report.markdown(results, verdicts, failures, setting))
        session.finish(verdicts, results)
        report.chart(results, setting, flags.out / "compare.svg")
    if failures:
        sys.exit("\n".join(["These heats failed:", *failures]))


if __name__ == "__main__":
    main()
