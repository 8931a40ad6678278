"""Kills a process that saves in a loop, at random moments, and checks that nothing is lost.

    python benchmarks/kill_saves.py --kills 50

Each new process restores what the last one left. That must be whole, and either the last save
that returned or the one that was under way. Full and incremental saves alternate.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import keras
import numpy as np

import keras_sharded_emb as kse

WIDTH = 16
GROUPS = 10
PATIENCE_SECONDS = 300


def rows_at(version: int, ids: np.ndarray) -> np.ndarray:
    """Each version rewrites every tenth row, so a mix of two saves cannot pass for one."""
    last_change = np.maximum(version - (version - ids) % GROUPS, 0)
    return np.repeat((last_change * GROUPS + ids % GROUPS)[:, None], WIDTH, 1).astype(np.float32)


def save_forever(path: Path, rows: int, pipe: Connection) -> None:
    """Sends the version that it restored, and then each version once it is saved."""
    tables = [
        kse.ShardedEmbedding(rows, WIDTH, num_shards=3, name="fixed"),
        kse.DynamicEmbedding(WIDTH, name="dynamic"),
    ]
    dense, inputs = keras.layers.Dense(1), keras.Input((), dtype="int64")
    model = keras.Model(inputs, dense(tables[0](inputs) + tables[1](inputs)))
    ids, restored = np.arange(rows), -1
    if any(path.parent.iterdir()):
        kse.restore(model, path)
        restored = int(dense.bias.numpy()[0])
        for table in tables:
            np.testing.assert_array_equal(table.read_rows(ids), rows_at(restored, ids))
    pipe.send(restored)
    for version in itertools.count(restored + 1):
        changed = ids[version % GROUPS :: GROUPS] if version else ids
        for table in tables:
            table.write_rows(changed, rows_at(version, changed))
        dense.bias.assign([version])
        kse.save(model, path, incremental=version % 2 == 1)
        pipe.send(version)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to test")
    arguments = parser.parse_args()
    generator, outcomes = random.Random(arguments.seed), Counter[str]()
    # This process never runs a TensorFlow op, so it can fork, and imports are paid for once.
    context = multiprocessing.get_context("fork")
    kse.save, kse.ShardedEmbedding  # noqa: B018
    with tempfile.TemporaryDirectory(prefix="kill-saves-", dir=arguments.folder) as folder:
        confirmed = -1
        for kill in range(arguments.kills + 1):
            pipe, other_end = context.Pipe(duplex=False)
            path = Path(folder, "checkpoint")
            child = context.Process(target=save_forever, args=(path, arguments.rows, other_end))
            child.start()
            other_end.close()
            try:
                restored = receive(pipe)
                if restored not in (confirmed, confirmed + 1):
                    raise SystemExit(f"Save {confirmed} had returned, but {restored} was restored.")
                if kill:
                    outcomes["found the new save" if restored > confirmed else "found the old"] += 1
                receive(pipe)
                start = time.monotonic()
                confirmed = receive(pipe)
                if len(os.listdir(folder)) > 3:
                    raise SystemExit(f"Killed saves are piling up: {os.listdir(folder)}")
                time.sleep(generator.uniform(0, 2 * (time.monotonic() - start)))
            finally:
                child.kill()
                child.join()
            try:
                while True:
                    confirmed = pipe.recv()
            except EOFError:
                pipe.close()
            if kill < arguments.kills:
                outcomes["left a folder beside the checkpoint"] += len(os.listdir(folder)) > 1
    print(json.dumps({"kills": arguments.kills, "lost": 0, **outcomes}))


def receive(pipe: Connection) -> int:
    try:
        if pipe.poll(PATIENCE_SECONDS):
            return int(pipe.recv())
    except EOFError:
        pass
    raise SystemExit("The saving process failed or hangs; a checkpoint may be lost.")


if __name__ == "__main__":
    main()
