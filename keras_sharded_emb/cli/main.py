"""Parses the command line and runs one command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from keras_sharded_emb.cli.errors import CommandError

# Each has add_commands(subparsers), which sets `run` to a function from arguments to exit status.
# None imports TensorFlow until its command runs, so the others start at once.
_COMMAND_MODULES: tuple[str, ...] = (
    "install_horovod",
    "doctor",
    "files",
    "plan",
    "publish",
    "serve",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="keras-sharded-emb", description="Tools for row-sharded Keras embedding tables."
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMAND_MODULES:
        importlib.import_module(f"keras_sharded_emb.cli.{name}").add_commands(subparsers)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (CommandError, OSError) as error:
        print(f"{parser.prog} {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
