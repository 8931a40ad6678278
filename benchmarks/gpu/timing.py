"""Times a step beside PyTorch's, and beside the memory's bandwidth."""

import itertools
import statistics
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.gpu import published
from benchmarks.gpu.core import Core
from benchmarks.gpu.steps import CoreStep, TorchStep
from benchmarks.gpu.trial import between
from benchmarks.workloads import BATCHES, Workload

TARGET = 3
WARM_UPS, ROUNDS = 2, 9
# Far above the rounding of a hot row's sum, and far below a step, which is about 0.005.
AGREEMENT = 1e-4
_ROW = "  {:<13} {:<8} {:>16} {:>16} {:>16} {:>6} {:<7} {:>6} {:>8}"
_LEGEND = f"""\
  Times are in ms: the median of {ROUNDS} rounds over {BATCHES} batches, and half their range.
  PyTorch has one EmbeddingBag for each table, or tables of one width joined, and the faster of
  int32 and int64 ids. The ratio is that of its best time to ours. The target is {TARGET}.
  GB/s counts only the bytes that a step must move, some of which a cache may serve.
  {published.NAME} {published.ASSUMED}."""


def run(core: Core, scale: float) -> list[str]:
    """Prints a table, and returns the failures. A missed target is shown, and is not one."""
    failures, bandwidth = [], None
    for name in (*workloads.WORKLOADS, published.NAME):
        try:
            bandwidth = bandwidth or _begin_table(core, scale)
            if name == published.NAME:
                _compare(core, name, published.workload(scale), "sgd", bandwidth)
            else:
                _compare(core, name, workloads.named(name, scale), "adagrad", bandwidth)
        except (AssertionError, RuntimeError) as error:
            print(f"  {name:<13} FAILED: {error}", flush=True)
            failures.append(f'The workload "{name}" was not timed: {error}')
    print(_LEGEND)
    return failures


def _begin_table(core: Core, scale: float) -> float:
    """Returns the bytes that a large copy reads and writes in a second."""
    source = torch.rand(int(2**29 * scale), device=core.device.name)
    target = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / statistics.median(_rounds(core, lambda _: target.copy_(source)))
    print(
        f"  A copy of {source.nbytes / 1e6:,.0f} MB reads and writes {bandwidth / 1e9:,.0f} GB/s."
    )
    headings = "ours", "PyTorch", "PyTorch, joined", "ratio", "target", "GB/s", "of copy"
    print(_ROW.format("workload", "rule", *headings), flush=True)
    return bandwidth


def _rounds(core: Core, step: Callable[[int], object]) -> list[float]:
    """The seconds of one step, in each round."""

    def each_batch() -> None:
        for batch in range(BATCHES):
            step(batch)

    return [core.device.seconds(each_batch) / BATCHES for _ in range(WARM_UPS + ROUNDS)][WARM_UPS:]


def _compare(core: Core, name: str, workload: Workload, rule: str, bandwidth: float) -> None:
    step: CoreStep | TorchStep = CoreStep(core, workload, rule)
    results, ours = _first_results(step, workload), _rounds(core, step.step)
    theirs: dict[bool, list[list[float]]] = {False: [], True: []}
    for joined, index_type in itertools.product(theirs, (torch.int32, torch.int64)):
        del step  # Its tables make room for the next.
        step = TorchStep(core.device.name, workload, rule, joined, index_type)
        for own, expected in zip(results, _first_results(step, workload), strict=True):
            between("a step against PyTorch's", own, expected - AGREEMENT, expected + AGREEMENT)
        theirs[joined].append(_rounds(core, step.step))
    columns = [ours, *(min(each, key=statistics.median) for each in theirs.values())]
    seconds, *others = map(statistics.median, columns)
    ratio, speed = min(others) / seconds, _least_bytes(workload, rule) / seconds
    times = [f"{1e3 * statistics.median(x):.3f} ±{500 * (max(x) - min(x)):.3f}" for x in columns]
    verdict = "met" if ratio >= TARGET else "MISSED"
    figures = f"{ratio:.2f}", verdict, f"{speed / 1e9:,.1f}", f"{speed / bandwidth:.0%}"
    print(_ROW.format(name, rule, *times, *figures), flush=True)


def _first_results(step: CoreStep | TorchStep, workload: Workload) -> list[np.ndarray]:
    """The sums and touched rows of a first step, which show that both sides do the same work."""
    step.step(0)
    results = []
    for table, (ids, _) in enumerate(workload.batches[0]):
        sums, rows = step.result(table)
        results += [sums, rows[torch.from_numpy(np.unique(ids)).to(rows.device)]]
    return [each.cpu().numpy().copy() for each in results]


def _least_bytes(workload: Workload, rule: str) -> float:
    """Each call reads the ids. Pooling reads each distinct row once, and writes the sums.

    The update reads the sums' gradients, and reads and writes each distinct row and its slot.
    """
    passes = 5 if rule == "adagrad" else 3
    total = sum(
        2 * ids.nbytes + 4 * shape.width * (passes * len(np.unique(ids)) + 2 * workload.batch_size)
        for batch in workload.batches
        for shape, (ids, _) in zip(workload.tables, batch, strict=True)
    )
    return total / BATCHES
