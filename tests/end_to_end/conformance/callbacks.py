"""A program for each callback. `training.py` says what " alike" in a name means."""

import contextlib
import csv
import http.server
import io
import json
import threading

import numpy as np
import tensorflow as tf
from end_to_end.conformance.programs import COUNT, IDS, NUMBERS, Program
from end_to_end.conformance.training import FROZEN
from keras import callbacks, optimizers

CALLBACKS = {}


def validation(place):
    return {"validation_data": place.mine((IDS[::-1], NUMBERS))}


def watched(make, epochs=2, **more):
    def program(place):
        return Program(
            fit={"callbacks": [make(place)], "epochs": epochs, **validation(place)}, **more
        )

    return program


class StopsInMidEpoch(callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["doubled"] = 2 * logs["loss"]

    def on_train_batch_end(self, batch, logs):
        self.model.stop_training = int(self.model.optimizer.iterations) == 5


def callback_list(place):
    def make(model, recorder):
        return callbacks.CallbackList([recorder], True, model=model, epochs=2, steps=3, verbose=0)

    return Program(fit={"callbacks": make})


def csv_logger(place):
    def read():
        with open(place.folder / "log.csv") as file:
            return [{name: float(x) for name, x in row.items()} for row in csv.DictReader(file)]

    return watched(lambda _: callbacks.CSVLogger(place.folder / "log.csv"), observe=read)(place)


def tensor_board(place):
    def read():
        files = sorted(map(str, place.folder.rglob("events.*")))
        events = [event for file in files for event in tf.compat.v1.train.summary_iterator(file)]
        values = [(event.step, value) for event in events for value in event.summary.value]
        return [[x.tag, step, tf.make_ndarray(x.tensor)] for step, x in values if "epoch" in x.tag]

    board = callbacks.TensorBoard(place.folder, write_graph=False)
    return watched(lambda _: board, observe=read)(place)


def remote_monitor(place):
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monitor = callbacks.RemoteMonitor(f"http://127.0.0.1:{server.server_port}", send_as_json=True)
    return watched(lambda _: monitor, observe=lambda: server.shutdown() or posts)(place)


def model_checkpoint(place):
    saver = callbacks.ModelCheckpoint(place.folder / "{epoch}.weights.h5", save_weights_only=True)
    names = lambda: sorted(path.name for path in place.folder.iterdir())  # noqa: E731
    return watched(lambda _: saver, observe=names)(place)


def orbax(place):
    class WithoutOrbax(callbacks.OrbaxCheckpoint):
        """Orbax needs JAX. Whether the callback is let through depends only on its class."""

        __init__ = callbacks.Callback.__init__
        on_train_batch_end = on_epoch_end = on_train_end = __del__ = lambda *_, **__: None
        set_model = callbacks.Callback.set_model

    return WithoutOrbax()


def printing(make):
    """Compares the lines that `make`'s calls print, without their numbers of seconds."""

    def program(place):
        found, output = make(place), io.StringIO()
        redirection = contextlib.redirect_stdout(output)
        redirection.__enter__()

        def read():
            lines = output.getvalue().splitlines()
            return [
                " ".join(x for x in line.split(" - ") if ":" in x or "s" not in x) for line in lines
            ]

        found.observe = read
        return found

    return program


CALLBACKS.update(
    BackupAndRestore=watched(lambda place: callbacks.BackupAndRestore(str(place.folder))),
    CSVLogger=csv_logger,
    Callback=watched(lambda _: StopsInMidEpoch(), 3),
    CallbackList=callback_list,
    EarlyStopping=watched(
        lambda _: callbacks.EarlyStopping(min_delta=9, patience=2, restore_best_weights=True), 9
    ),
    History=watched(lambda _: callbacks.History()),
    LambdaCallback=watched(
        lambda _: callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(n=epoch))
    ),
    LearningRateScheduler=watched(
        lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2), 3
    ),
    ModelCheckpoint=model_checkpoint,
    OrbaxCheckpoint=watched(orbax),
    ProgbarLogger=printing(
        lambda place: Program(fit={"callbacks": [callbacks.ProgbarLogger()], "verbose": 2})
    ),
    ReduceLROnPlateau=watched(lambda _: callbacks.ReduceLROnPlateau(min_delta=9, patience=1), 4),
    RemoteMonitor=remote_monitor,
    SwapEMAWeights=lambda place: watched(
        lambda _: callbacks.SwapEMAWeights(),
        compile={"optimizer": optimizers.SGD(0.02, use_ema=True)},
        **FROZEN,
    )(place),
    TensorBoard=tensor_board,
    TerminateOnNaN=watched(
        lambda _: callbacks.TerminateOnNaN(), y=np.where(np.arange(COUNT)[:, None] == 8, np.inf, 1)
    ),
)
