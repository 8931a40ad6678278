"""Checks a range of seeds on real ranks, and prints a summary.

    PYTHONPATH=tests python -m ranks.cases.random_steps.runner 0:2000
    PYTHONPATH=tests python -m ranks.cases.random_steps.runner 17 40:50 --ranks 3

TensorFlow never frees some of what it traces, so each chunk of seeds gets new processes.
"""

import argparse
import collections
import json
import sys
import tempfile
import textwrap
from pathlib import Path

from support.launch import Launch

MODULE = "random_steps.checks"
# The ranks have a core each, and tensors too small to share among threads.
THREADS = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}


def launch(seeds, ranks, folder, cases=("case_seeds",), deadline=600):
    variables = {**THREADS, "RANDOM_STEPS_SEEDS": ",".join(map(str, seeds))}
    return Launch(
        MODULE, ranks, folder, cases, deadline=deadline, KERAS_SHARDED_EMB_TIMEOUT="60", **variables
    )


def read_records(folder):
    path = folder / "case_seeds" / "records.jsonl"
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_chunk(seeds, ranks, folder):
    """Returns the records of one launch. If it ended early, the last is of the seed it was on."""
    try:
        launch(seeds, ranks, folder, deadline=120 + 10 * len(seeds)).result("case_seeds")
    except AssertionError as error:
        records = read_records(folder)
        if len(records) < len(seeds):
            records.append(crash_record(seeds[len(records)], ranks, f"{folder}:\n{error}"))
        return records
    return read_records(folder)


def crash_record(seed, ranks, message):
    from ranks.cases.random_steps.programs import draw

    return {
        "seed": seed,
        "program": str(draw(seed, ranks)),
        "outcome": "failed",
        "errors": [f"The job ended; see {message}"],
        "differences": [],
    }


def describe(record, remarks):
    return f"Seed {record['seed']}\n" + textwrap.indent(
        "\n".join([record["program"], *remarks]), "    "
    )


def tally(records):
    counts = collections.Counter(record["outcome"] for record in records)
    outcomes = [f"{counts[name]} {name}" for name in ("split", "joined", "refused", "failed")]
    return f"{len(records)} programs: {', '.join(outcomes)}"


def summary(records):
    failed = [record for record in records if record["outcome"] == "failed"]
    passed = [record for record in records if record["outcome"] != "failed"]
    needless = [x for x in passed if x["outcome"] == "joined" and x["is_example_wise"]]
    lines = []
    if needless:
        lines.append("Joined, although they keep examples apart:")
        lines += [describe(record, record["warnings"]) for record in needless]
    if failed:
        lines.append("Failed:")
        lines += [describe(x, [*x["errors"], *x["differences"][:6]]) for x in failed]
        lines.append(f"Failed seeds: {' '.join(str(record['seed']) for record in failed)}")
    lines.append(tally(records))
    if passed:
        example_wise = sum(record["is_example_wise"] for record in passed)
        gap = max(record["gap"] for record in passed)
        seconds = sum(record["seconds"] for record in passed) / len(passed)
        lines.append(f"{len(needless)} of {example_wise} example-wise programs were joined.")
        lines.append(f"Those that passed took {seconds:.2f} s each, and were within {gap:.1e}.")
    return "\n".join(lines)


def seed_range(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="+", type=seed_range, help="SEED, or START:STOP")
    parser.add_argument("--ranks", type=int, choices=(2, 3), default=2)
    parser.add_argument("--chunk", type=int, default=150, help="seeds for each launch")
    arguments = parser.parse_args()
    seeds = [seed for some in arguments.seeds for seed in some]
    folder = Path(tempfile.mkdtemp(prefix="random_steps_"))
    print(f"Records and logs are in {folder}", file=sys.stderr)
    records = []
    while len(records) < len(seeds):
        chunk = seeds[len(records) : len(records) + arguments.chunk]
        records += run_chunk(chunk, arguments.ranks, folder / str(len(records)))
        print(tally(records), file=sys.stderr)
    print(summary(records))
    return int(any(record["outcome"] == "failed" for record in records))


if __name__ == "__main__":
    sys.exit(main())
