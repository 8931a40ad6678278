"""A `CSVLogger`'s file across a restart, after which it should have each epoch once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from keras.callbacks import Callback, CSVLogger


@contextlib.contextmanager
def keeping_lines(callbacks: list[Callback]) -> Iterator[list[CSVLogger]]:
    """Surrounds `on_train_begin`, in which these loggers would empty their files."""
    loggers = [each for each in callbacks if isinstance(each, CSVLogger) and not each.append]
    try:
        for logger in loggers:
            logger.append = True
        yield loggers
    finally:
        for logger in loggers:
            logger.append = False


def drop_lines_from(epoch: int, loggers: list[CSVLogger]) -> None:
    """Those epochs came after the save, and will be run again."""
    for logger in (each for each in loggers if os.path.isfile(each.filename)):
        size = 0
        for line in Path(logger.filename).read_bytes().splitlines(keepends=True):
            first = line.partition(logger.sep.encode())[0]
            if first.isdigit() and int(first) >= epoch:
                break
            size += len(line)
        os.truncate(logger.filename, size)
