"""FAISS's exact index, in an environment of its own. Each line of input has it time one search."""

import sys
import time
from pathlib import Path

import faiss
import numpy as np


def main(folder: Path, k: int) -> None:
    rows, queries = (np.load(folder / f"{name}.npy") for name in ("rows", "queries"))
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(rows)
    np.save(folder / "ids.npy", index.search(queries, k)[1])
    for _ in sys.stdin:
        start = time.perf_counter()
        index.search(queries, k)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
