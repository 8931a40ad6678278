"""Times this library beside FBGEMM, TorchRec, PyTorch, TFRA and stock Keras.

A step is a sum lookup, its backward pass and an Adagrad update, on the same batches and cores.
The peers are installed under build/peers on first use. A full run needs about 20 GiB of memory,
and root for the contenders whose ranks are joined by a link with a delay.
"""

import sys
import time
from collections.abc import Sequence

from benchmarks import report, workloads
from benchmarks.harness.environments import python_for
from benchmarks.harness.link import NoLinkError
from benchmarks.harness.session import (
    Session,
    describe_machine,
    make_parser,
    open_session,
    print_heat,
)
from benchmarks.harness.workers import WorkerError
from benchmarks.lineup import CONTENDERS, Results, judge, plan_heats


def _plan(names: Sequence[str], chosen: Sequence[str]) -> dict[str, list[list[str]]]:
    return {name: heats for name in names if (heats := plan_heats(name, chosen))}


def _prepare_link(
    session: Session, names: Sequence[str], chosen: Sequence[str]
) -> tuple[list[str], str]:
    """Returns the contenders that can run, and what there is to say about the delayed link."""
    running = [name for name in chosen if set(names) & set(CONTENDERS[name].workloads)]
    delayed = [name for name in running if CONTENDERS[name].entry.launch.delayed]
    if not delayed:
        return running, ""
    try:
        note = str(session.pool.link())
    except NoLinkError as error:
        note = f"Left out for want of a delayed link: {', '.join(delayed)}. {error}"
        running = [name for name in running if name not in delayed]
    print(note, flush=True)
    return running, note


def main() -> None:
    parser = make_parser(__doc__)
    for flag, names in (("--workloads", workloads.WORKLOADS), ("--contenders", list(CONTENDERS))):
        parser.add_argument(
            flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
        )
    flags = parser.parse_args()
    if not _plan(flags.workloads, flags.contenders):
        parser.error("None of these contenders runs on these workloads.")

    failures = []
    with open_session("compare", flags) as session:
        chosen, link_note = _prepare_link(session, flags.workloads, flags.contenders)
        plan = _plan(flags.workloads, chosen)
        if not plan:
            sys.exit("No contenders are left.")
        for name in {name for heats in plan.values() for heat in heats for name in heat}:
            python_for(CONTENDERS[name].entry.launch.environment)

        start = time.monotonic()
        results: Results = {workload: [] for workload in plan}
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
        page = report.markdown(results, verdicts, failures, f"{setting} {link_note}".strip())
        (flags.out / "compare.md").write_text(page)
        session.finish(verdicts, results)
        report.chart(results, setting, flags.out / "compare.svg")
    if failures:
        sys.exit("\n".join(["These heats failed:", *failures]))


if __name__ == "__main__":
    main()
