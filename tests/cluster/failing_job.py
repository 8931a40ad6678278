"""The example's job, gone wrong: `python failing_job.py FAULT CHECKPOINT [RAY_ADDRESS]`."""

import sys
import time

import keras
from train import train

import keras_sharded_emb as kse


def run(fault, checkpoint):
    def fail(batch, logs):
        if batch == 150 and fault == "stall":
            kse.init(timeout=5)
            time.sleep(600 * kse.rank())
        if batch == 150 and fault == "exception" and kse.rank() == 1:
            raise OSError("the disk " + "is on fire")  # In two parts, so no traceback quotes it.

    return train(checkpoint, 200, 70, [keras.callbacks.LambdaCallback(on_train_batch_end=fail)])


def run_on_ray(fault, checkpoint, address):
    import ray
    from ray_job import run_with_restarts

    ray.init(address)
    restarts = 0 if fault == "stall" else 1
    run_with_restarts(lambda: run(fault, checkpoint), restarts, hosts=2, per_host=1, cpus=1)


if __name__ == "__main__":
    (run_on_ray if sys.argv[3:] else run)(*sys.argv[1:])
