"""Runs the command line as `python -m keras_sharded_emb`."""

import sys

from keras_sharded_emb.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
