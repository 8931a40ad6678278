"""Noticing a stall in a custom loop, where no code of ours surrounds the step.

Horovod has a stall check of its own, but over Gloo it never fires. This one looks at what the
main thread is running, now and then, so it adds nothing to a step.
"""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_sharded_emb.distributed import faults
from keras_sharded_emb.distributed.ledgers import traffic
from keras_sharded_emb.distributed.threads import seconds_since_shutdown

LOOKS_PER_TIMEOUT = 20
EAGER_COLLECTIVES = "keras_sharded_emb.distributed.collectives"


def watch_custom_loops(give_up: Callable[[], None]) -> None:
    """Calls `give_up` once a call with collectives has finished none for the whole timeout."""
    seen, since, looked = None, 0.0, 0.0
    while True:
        time.sleep(0.5)
        now = time.monotonic()
        if now - looked < faults.timeout() / LOOKS_PER_TIMEOUT and not seconds_since_shutdown():
            continue
        looked = now
        call = None if faults.is_waiting() else _running_call()
        state = None if call is None else (id(call), traffic()["collectives"])
        if state is None or state != seen:
            seen, since = state, now
        elif faults.is_overdue(since):
            if call is EAGER_COLLECTIVES or _has_collectives(call):
                give_up()
            since = now


def _running_call() -> Any:
    """The module of an eager collective, or the traced function that is running, or None."""
    frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module == EAGER_COLLECTIVES:
            return EAGER_COLLECTIVES
        if module.startswith("tensorflow.") and "self" in frame.f_code.co_varnames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, tf.types.experimental.ConcreteFunction):
                return owner
        frame = frame.f_back
    return None


def _has_collectives(function: Any) -> bool:
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return any(node.op.startswith("Horovod") and "kse_" in node.name for node in nodes)
