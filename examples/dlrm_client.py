"""Asks a served DLRM for two click rates over HTTP. It needs only Python's standard library.

keras-sharded-emb serve results/serving &
python examples/dlrm_client.py
python examples/dlrm_client.py --serve results/serving   # starts and stops a server of its own
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from typing import Any


def example(counts: list[int], bag: list[int]) -> dict[str, Any]:
    """A bag is a list of any length, and needs no padding."""
    return {"integers": counts, **{f"C{number}": bag for number in range(1, 27)}}


def predict(url: str, instances: list[dict[str, Any]]) -> Any:
    body = json.dumps({"instances": instances}).encode()
    request = urllib.request.Request(f"{url}:predict", body, {"Content-Type": "application/json"})
    # A proxy from the environment could not reach a server on this machine.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as response:
        return json.load(response)


@contextlib.contextmanager
def own_server(export: str) -> Iterator[str]:
    command = [sys.executable, "-m", "keras_sharded_emb", "serve", export, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            # The server prints its address once it is ready.
            found = re.search(r"http://\S+", next(iter(server.stdout or ()), ""))
            if found is None:
                raise SystemExit("The server did not start.")
            yield found[0]
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description="Asks a served DLRM for two click rates.")
    parser.add_argument("--url", default="http://127.0.0.1:8501/v1/models/model")
    parser.add_argument("--serve", metavar="EXPORT", help="start a server for this folder")
    options = parser.parse_args()
    instances = [example([40, 0, *[3] * 11], [1, 2, 7]), example([0, 40, *[3] * 11], [5])]
    with own_server(options.serve) if options.serve else contextlib.nullcontext(options.url) as url:
        answer = predict(url, instances)
    print(f"POST {url}:predict")
    print(json.dumps(answer))


if __name__ == "__main__":
    main()
