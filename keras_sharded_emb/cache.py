"""The folder for things built on this machine: native kernels and Horovod's wheel."""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

CACHE_VARIABLE = "KERAS_SHARDED_EMB_CACHE"


def cache_folder() -> Path:
    """Returns a writable folder: the chosen one, the user's cache, or a private temporary one."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen:
        folder = Path(chosen).expanduser().absolute()
        if not _is_writable(folder):
            raise OSError(
                f"{CACHE_VARIABLE} names {folder}, which cannot be written. "
                "Name a writable folder, or unset it."
            )
        return folder
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(base) / "keras_sharded_emb"
    if folder.is_absolute() and _is_writable(folder):
        return folder
    folder = Path(tempfile.gettempdir()) / f"keras_sharded_emb-{os.getuid()}"
    # Libraries are loaded from here, so nobody else may be able to write to it.
    if not (_is_writable(folder) and _is_private(folder)):
        raise OSError(
            f"Neither {base} nor {folder} can hold the cache. "
            f"Set {CACHE_VARIABLE} to a writable folder."
        )
    return folder


@contextlib.contextmanager
def exclusive(lock_path: Path) -> Iterator[None]:
    """Lets one process at a time build something. The lock ends with its process."""
    with open(lock_path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.getuid()
        and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
