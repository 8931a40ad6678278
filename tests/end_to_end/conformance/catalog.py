"""Keras's names, and the program for each. As a script, it runs some and records the results:

`catalog.py stock|ours FOLDER [NAME ...]`, alone or on two ranks.
"""

import contextlib
import functools
import inspect
import json
import sys
import time
import warnings
from pathlib import Path

import keras
from end_to_end.conformance import arguments, callbacks, layers, objectives, training
from end_to_end.conformance.programs import Place, run

import keras_sharded_emb as kse
from keras_sharded_emb.distributed.job import current_job

NAMESPACES = {
    "layers": layers.PROGRAMS,
    "losses": objectives.LOSSES,
    "metrics": objectives.METRICS,
    "optimizers": training.OPTIMIZERS,
    "optimizers.schedules": training.SCHEDULES,
    "regularizers": training.REGULARIZERS,
    "constraints": training.CONSTRAINTS,
    "callbacks": callbacks.CALLBACKS,
}
METHODS = {
    "compile": arguments.COMPILE,
    "fit": arguments.FIT,
    "evaluate": arguments.EVALUATE,
    "predict": arguments.PREDICT,
}
PROGRAMS = {
    f"{group}.{name}": program
    for group, programs in {**NAMESPACES, **METHODS}.items()
    for name, program in programs.items()
}


@functools.cache
def keras_names():
    """Each name in this Keras, with that of its program: its own, that of an alias, or None."""
    found = {}
    for group, programs in NAMESPACES.items():
        space = functools.reduce(getattr, group.split("."), keras)
        for name in (name for name in dir(space) if not name.startswith("_")):
            same = [x for x in (name, *programs) if getattr(space, x, None) is getattr(space, name)]
            found[f"{group}.{name}"] = next((f"{group}.{x}" for x in same if x in programs), None)
    for method, programs in METHODS.items():
        for name in inspect.signature(getattr(keras.Model, method)).parameters:
            if name not in ("self", "kwargs"):
                found[f"{method}.{name}"] = f"{method}.{name}" if name in programs else None
    return found


def main(table, folder, *names):
    kse.init(timeout=120)
    warnings.simplefilter("ignore")
    for name in names:
        place, started = Place(table == "stock", Path(folder, name, str(kse.rank()))), time.time()
        place.folder.mkdir(parents=True)
        # A program may redirect the output, or set a policy.
        with contextlib.redirect_stdout(sys.stdout):
            record = run(PROGRAMS[name], place)
        keras.backend.clear_session(free_memory=False)
        Path(folder, f"{name}.{kse.rank()}.json").write_text(json.dumps(record))
        print(f"{name}: {time.time() - started:.1f} s", flush=True)
        current_job().all_gather_object(f"the end of {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
