"""A job whose ranks are threads of this process, for more ranks than could be launched."""

import concurrent.futures
import threading

import numpy as np
import tensorflow as tf

from keras_sharded_emb.distributed.job import Job


class ThreadTransport:
    """One rank's end. It works in eager code only."""

    def __init__(self, rank, posted, barrier):
        self.rank, self._posted, self._barrier = rank, posted, barrier

    def _gather(self, name, value):
        self._posted[self.rank] = name, value
        self._barrier.wait()
        names, values = zip(*self._posted, strict=True)
        self._barrier.wait()
        assert len(set(names)) == 1, names
        return values

    def allreduce(self, tensor, name):
        return tf.constant(np.sum(self._gather(name, tensor.numpy()), 0))

    def allgather(self, tensor, name=None):
        return tf.constant(np.concatenate(self._gather(name, tensor.numpy())))

    def alltoall(self, flat, counts, name):
        pieces = self._gather(name, np.split(flat.numpy(), np.cumsum(counts)[:-1]))
        own = [by_rank[self.rank] for by_rank in pieces]
        return tf.constant(np.concatenate(own)), tf.constant(list(map(len, own)))

    def broadcast(self, tensor):
        return self._gather(None, tensor)[0]


def on_threads(size, program):
    """Runs `program(job)` as each of `size` ranks. Returns its result or its error, by rank."""
    posted, barrier = [None] * size, threading.Barrier(size, timeout=120)
    jobs = [
        Job(rank, size, transport=ThreadTransport(rank, posted, barrier)) for rank in range(size)
    ]
    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(program, job) for job in jobs]
    errors = [future.exception() for future in futures]
    if barrier.broken:
        causes = [
            each for each in errors if each and type(each) is not threading.BrokenBarrierError
        ]
        raise AssertionError("A rank did not come to a collective.") from next(iter(causes), None)
    return [error or future.result() for error, future in zip(errors, futures, strict=True)]
