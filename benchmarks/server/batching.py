"""Compares the server with and without batching, under 32 clients, on the DLRM example's export."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import keras_sharded_emb as kse
from benchmarks.harness.session import Verdict, make_parser, open_session
from benchmarks.server.load import Reply, post, replies
from benchmarks.server.processes import ServerProcess
from examples import dlrm

CLIENTS, TURN_SECONDS, WARM_UP_SECONDS = 32, 4.0, 0.3
FLAGS = {"batched": [], "unbatched": ["--no-batching"]}


def export_dlrm(folder: Path, rows: int) -> tuple[list[bytes], np.ndarray]:
    """Gives requests of one example, with bags as long as the example's data has, and answers."""
    model, random, count = dlrm.build_model(rows), np.random.default_rng(0), 2000
    kse.export(model, folder)
    columns = {"integers": random.integers(0, 100, (count, dlrm.NUM_INTEGERS)).astype(np.float32)}
    for name in dlrm.CATEGORIES:
        is_used = np.arange(4) < random.integers(0, 5, (count, 1))
        columns[name] = np.where(is_used, random.integers(0, rows, (count, 4)), dlrm.PADDING)
    examples = [
        {name: x[row][x[row] != dlrm.PADDING].tolist() for name, x in columns.items()}
        for row in range(count)
    ]
    return [post({"instances": [example]}) for example in examples], np.asarray(model(columns))


def turn(port: int, requests: list[bytes], clients: int, seconds: float) -> list[Reply]:
    start, kept = time.monotonic() + WARM_UP_SECONDS, []
    with contextlib.closing(replies(port, requests, clients)) as stream:
        for reply in stream:
            if reply.received > start + seconds:
                break
            if reply.received > start:
                kept.append(reply)
    return kept


def summarize(turns: list[list[Reply]], seconds: float, expected: np.ndarray) -> dict[str, float]:
    every = [reply for each in turns for reply in each]
    if failed := [reply for reply in every if reply.status != 200]:
        raise SystemExit(f"{len(failed)} requests failed: {failed[0].body!r}")
    served = [json.loads(reply.body)["predictions"][0] for reply in every]
    np.testing.assert_allclose(served, expected[[reply.request for reply in every]], atol=1e-5)
    median, slow = np.percentile([1e3 * (x.received - x.sent) for x in every], [50, 99])
    rate = float(np.median([len(each) / seconds for each in turns]))
    return {"requests_per_second": rate, "median_ms": median, "p99_ms": slow}


def main() -> None:
    flags = make_parser(__doc__).parse_args()
    seconds = max(0.5, TURN_SECONDS * flags.scale)
    with open_session("server_batching", flags) as session, contextlib.ExitStack() as stack:
        export = session.scratch / "serving"
        requests, expected = export_dlrm(export, max(100, int(100_000 * flags.scale)))
        servers = {
            name: stack.enter_context(ServerProcess(export, session.scratch / name, *options))
            for name, options in FLAGS.items()
        }
        results: dict[str, Any] = {}
        for clients, length in ((CLIENTS, seconds), (1, seconds / 4)):
            turns: dict[str, list[list[Reply]]] = {name: [] for name in servers}
            for _ in range(flags.rounds):
                for name, server in servers.items():
                    turns[name].append(turn(server.port, requests, clients, length))
            for name in servers:
                found = results[f"{name}, {clients}"] = summarize(turns[name], length, expected)
                print(
                    f"{name}, {clients} at once: {found['requests_per_second']:,.0f} requests a "
                    f"second, median {found['median_ms']:.2f} ms, 99th percentile "
                    f"{found['p99_ms']:.2f} ms"
                )
            if clients == CLIENTS:
                totals = servers["batched"].metrics()
                mean = totals["kse_batch_size_sum"] / totals["kse_batch_size_count"]
                print(f"A batch has {mean:.1f} examples on average.")
        rates = [results[f"{name}, {CLIENTS}"]["requests_per_second"] for name in FLAGS]
        claim = f"Requests a second of {CLIENTS} clients, with batching over without"
        session.finish([Verdict(claim, rates[0] / rates[1], at_least=3)], results)


if __name__ == "__main__":
    main()
