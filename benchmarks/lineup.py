"""Who is compared with whom, and the targets."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence

from benchmarks.harness.heats import Entry, Measurement
from benchmarks.harness.launch import Launch
from benchmarks.harness.session import Verdict
from benchmarks.workloads import WORKLOADS

# By workload: the measurements of each heat, by contender.
Results = dict[str, list[dict[str, Measurement]]]

_ONE_HOT = ("one-hot",)
_LARGE = ("one-hot", "multi-hot", "wide")
# FBGEMM, and TorchRec with it, refuses a width of 1.
_NOT_WIDE = tuple(name for name in WORKLOADS if name != "wide")
_LARGE_NOT_WIDE = tuple(name for name in _LARGE if name in _NOT_WIDE)


@dataclasses.dataclass(frozen=True)
class Contestant:
    label: str
    entry: Entry
    workloads: Sequence[str] = WORKLOADS


_OURS = Entry("ours:Collection")
_FBGEMM = Entry("torch_tables:Fbgemm", Launch("torch"))
_TORCHREC = Entry("torchrec_tables:TorchRec", Launch("torch", 2))
_DELAYED_TORCHREC = Entry(_TORCHREC.factory, Launch("torch", 2, delayed=True))
_WITH_SMALL_TABLES = ("small-tables", "mixed")
CONTENDERS = {
    "ours": Contestant("Ours", _OURS),
    "fbgemm": Contestant("FBGEMM", _FBGEMM, _NOT_WIDE),
    "pytorch": Contestant(
        "PyTorch EmbeddingBag", Entry("torch_tables:SparseEmbeddingBag", Launch("torch"))
    ),
    "ours-portable": Contestant("Ours, portable", Entry(_OURS.factory, Launch(kernels="portable"))),
    "keras": Contestant("Stock Keras 3", Entry("stock_keras:StockKeras")),
    "ours-row-wise": Contestant("Ours, row-wise", _OURS.using(row_wise=True)),
    "fbgemm-row-wise": Contestant("FBGEMM, row-wise", _FBGEMM.using(row_wise=True), _NOT_WIDE),
    "ours-dynamic": Contestant("Ours, dynamic", _OURS.using(dynamic=True), _ONE_HOT),
    "tfra": Contestant("TFRA hash table", Entry("tfra:Tfra", Launch("tfra")), _ONE_HOT),
    "ours-2-ranks": Contestant("Ours, 2 ranks", Entry(_OURS.factory, Launch(ranks=2))),
    "torchrec": Contestant("TorchRec, 2 ranks", _TORCHREC, _NOT_WIDE),
    "torchrec-replicated": Contestant(
        "TorchRec, 2 ranks, small tables replicated",
        _TORCHREC.using(replicate=True),
        _WITH_SMALL_TABLES,
    ),
    "ours-delayed": Contestant(
        "Ours, 2 ranks, delayed link",
        Entry(_OURS.factory, Launch(ranks=2, delayed=True)),
        _NOT_WIDE,
    ),
    "torchrec-delayed": Contestant("TorchRec, 2 ranks, delayed link", _DELAYED_TORCHREC, _NOT_WIDE),
    "torchrec-delayed-replicated": Contestant(
        "TorchRec, 2 ranks, delayed link, small tables replicated",
        _DELAYED_TORCHREC.using(replicate=True),
        _WITH_SMALL_TABLES,
    ),
    "ours-dlrm": Contestant(
        "Ours, DLRM fit, 2 ranks", Entry("our_dlrm:OurDlrm", Launch(ranks=2)), _ONE_HOT
    ),
    "torchrec-dlrm": Contestant(
        "TorchRec, DLRM, 2 ranks",
        Entry("torchrec_tables:TorchRecDlrm", Launch("torch", 2)),
        _ONE_HOT,
    ),
    "floor": Contestant("Floor: touch the rows", Entry("floor:Floor")),
}

# One copy of the one-hot tables with their state takes 6.2 GiB, so a heat holds at most two.
_HEATS = [
    ("ours", "fbgemm", "ours-dynamic", "tfra"),
    ("ours", "floor"),
    ("ours", "pytorch"),
    ("ours", "keras"),
    ("ours-portable", "keras"),
    ("ours-row-wise", "fbgemm-row-wise"),
    ("ours-2-ranks", "torchrec", "torchrec-replicated"),
    ("ours-delayed", "torchrec-delayed", "torchrec-delayed-replicated"),
    ("ours-dlrm", "torchrec-dlrm"),
]


def plan_heats(workload: str, chosen: Sequence[str]) -> list[list[str]]:
    running = [
        name for name in CONTENDERS if name in chosen and workload in CONTENDERS[name].workloads
    ]
    if len(running) <= 2:
        return [running] if running else []
    heats = [[name for name in heat if name in running] for heat in _HEATS]
    heats = [heat for index, heat in enumerate(heats) if heat not in heats[:index]]
    return [heat for heat in heats if not any(set(heat) < set(other) for other in heats)]


PAIRS = [
    ("ours", "fbgemm"),
    ("ours-row-wise", "fbgemm-row-wise"),
    ("ours", "pytorch"),
    ("ours-2-ranks", "torchrec"),
    ("ours-delayed", "torchrec-delayed"),
    ("ours-dlrm", "torchrec-dlrm"),
    ("ours", "keras"),
    ("ours-portable", "keras"),
    ("ours-dynamic", "tfra"),
    ("ours", "ours-dynamic"),
]


def speedups(results: Results, ours: str, peer: str) -> dict[str, float]:
    """The peer's median time over ours, on each workload where the two shared a heat.

    A peer that also ran with replicated tables counts with the faster of its two times.
    """
    return {
        workload: min(heat[peer].median, heat.get(f"{peer}-replicated", heat[peer]).median)
        / heat[ours].median
        for workload, heats in results.items()
        for heat in heats
        if ours in heat and peer in heat
    }


@dataclasses.dataclass(frozen=True)
class _Target:
    ours: str
    peer: str
    workloads: Sequence[str]
    at_least: float | None = None
    at_most: float | None = None
    summary: str = "lowest"


_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "lowest": min,
    "geometric mean": statistics.geometric_mean,
}
_TARGETS = [
    _Target("ours", "fbgemm", _NOT_WIDE, 1.5, summary="geometric mean"),
    _Target("ours", "fbgemm", _NOT_WIDE, 1),
    _Target("ours-row-wise", "fbgemm-row-wise", _NOT_WIDE, 1.1, summary="geometric mean"),
    _Target("ours-row-wise", "fbgemm-row-wise", _LARGE_NOT_WIDE, 2.5),
    _Target("floor", "ours", _ONE_HOT, at_most=1.8),
    _Target("ours", "pytorch", ["wide"], 2.5),
    _Target("ours-2-ranks", "torchrec", _NOT_WIDE, 3, summary="geometric mean"),
    _Target("ours-2-ranks", "torchrec", _NOT_WIDE, 1),
    _Target("ours-delayed", "torchrec-delayed", _NOT_WIDE, 2, summary="geometric mean"),
    _Target("ours-dlrm", "torchrec-dlrm", _ONE_HOT, 3),
    _Target("ours", "keras", _LARGE, 20),
    _Target("ours", "keras", ["small-tables"], 3),
    _Target("ours-portable", "keras", _LARGE, 10),
    _Target("ours-portable", "keras", ["small-tables"], 1),
    _Target("ours-dynamic", "tfra", _ONE_HOT, 2),
    _Target("ours", "ours-dynamic", _ONE_HOT, at_most=1.5),
]


def judge(results: Results) -> list[Verdict]:
    """Each target that was measured. One that lacks some of its workloads says so."""
    verdicts = []
    for target in _TARGETS:
        ratios = speedups(results, target.ours, target.peer)
        ratios = {name: ratios[name] for name in target.workloads if name in ratios}
        if not ratios:
            continue
        where = ", ".join(ratios)
        if len(ratios) > 1:
            where = f"{target.summary} of {where}"
        if len(ratios) < len(target.workloads):
            where += " only"
        claim = f"Time of {target.peer} over {target.ours} ({where})"
        ratio = _SUMMARIES[target.summary](list(ratios.values()))
        verdicts.append(Verdict(claim, ratio, target.at_least, target.at_most))
    return verdicts
