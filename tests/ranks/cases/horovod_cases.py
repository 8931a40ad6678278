"""Each case fails when Horovod changes something that `internals/` relies on. For several ranks.

`test_faults.py` covers the text of its errors, and the end of its thread.
"""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import keras_sharded_emb as kse
from keras_sharded_emb.distributed.job import current_job
from keras_sharded_emb.internals import horovod_state, ops
from keras_sharded_emb.internals.variables import GuardedVariable


def case_horovods_build_and_thread_are_found():
    import horovod

    assert horovod_state.built_for(Path(horovod.__file__).parent) == tf.__version__
    assert horovod_state._background is not None and not horovod_state.seconds_since_shutdown()


def case_horovods_ops_are_found_in_a_trace():
    def run(x):
        return kse.global_sum(x), kse.all_gather(x)

    graph = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([2])).graph
    assert ops.our_collectives(graph) == ["kse_all_gather", "kse_global_sum", "kse_shapes"]


def case_horovods_broadcast_gives_itself_away():
    import horovod.tensorflow as hvd

    class Refusing(GuardedVariable):
        def on_horovod(self):
            raise RuntimeError("Noticed")

    variable = Refusing(1.0)
    variable.guard_value()
    variable.assign(2.0)
    with pytest.raises(RuntimeError, match="Noticed"):
        hvd.broadcast_variables([variable.value], 0)


def case_all_to_alls_that_wait_together_keep_their_lengths():
    """Our build of Horovod sends the lengths of four ahead, and asks for those of the others."""
    transport, rank, size = current_job().transport, kse.rank(), kse.size()

    def message(source, target, number, turn):
        return np.full((source + 2 * target + number + turn) % 5, 100 * source + number, np.int32)

    @tf.function(input_signature=[[(tf.TensorSpec([None], tf.int32),) * 2] * 7])
    def exchange(sent):
        return [transport.alltoall(*each, f"together_{n}")[0] for n, each in enumerate(sent)]

    for turn in range(10):
        parts = [[message(rank, other, n, turn) for other in range(size)] for n in range(7)]
        sent = [(np.concatenate(each), np.int32(list(map(len, each)))) for each in parts]
        for number, arrived in enumerate(exchange(sent)):
            expected = [message(other, rank, number, turn) for other in range(size)]
            np.testing.assert_array_equal(arrived, np.concatenate(expected))
