"""Runs a training function on a Ray cluster, and starts it again whenever a worker fails.

python examples/cluster/ray_job.py --checkpoint /shared/run --hosts 2
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import ray
from horovod.ray import RayExecutor
from train import argument_parser, train

# How long the other ranks get to end after the first has failed, perhaps with a better reason.
REPORT_SECONDS = 15


def run_once(function: Callable[[], Any], hosts: int, per_host: int, cpus: int) -> Any:
    """Returns rank 0's result. The workers are new: a process can join only one job."""
    size = hosts * per_host
    executor = RayExecutor(
        RayExecutor.create_settings(),
        num_hosts=hosts,
        num_workers_per_host=per_host,
        cpus_per_worker=cpus,
    )
    try:
        # Ray only counts cores, so a worker would otherwise use those of other jobs too.
        threads = {"TF_NUM_INTRAOP_THREADS": cpus, "TF_NUM_INTEROP_THREADS": cpus}
        executor.start(extra_env_vars=threads)
        calls = executor.run_remote(function)
        try:
            return ray.get(calls)[0]
        except ray.exceptions.RayError:
            ended, _ = ray.wait(calls, num_returns=len(calls), timeout=REPORT_SECONDS)
            for call in ended:
                try:
                    ray.get(call)
                except ray.exceptions.RayError as error:
                    print(f"Rank {calls.index(call)} of {size} failed:\n{error}", file=sys.stderr)
            raise
    finally:
        executor.shutdown()


def run_with_restarts(function: Callable[[], Any], restarts: int, **layout: int) -> Any:
    for restart in range(1, restarts + 1):
        try:
            return run_once(function, **layout)
        except ray.exceptions.RayError:
            print(f"Restart {restart} of {restarts}, from the newest save.", file=sys.stderr)
    return run_once(function, **layout)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--address", default="auto", help="the Ray cluster's")
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--per-host", type=int, default=1, help="ranks on each host")
    parser.add_argument("--cpus", type=int, default=1, help="cores for each rank")
    parser.add_argument("--restarts", type=int, default=5)
    options = parser.parse_args()
    ray.init(options.address)
    result = run_with_restarts(
        lambda: train(options.checkpoint, options.steps, options.every_steps),
        options.restarts,
        hosts=options.hosts,
        per_host=options.per_host,
        cpus=options.cpus,
    )
    print(json.dumps(result))
