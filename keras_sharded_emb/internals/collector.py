"""Python's cycle collector, which stops every thread while it runs."""

import gc


def exempt_existing_objects() -> None:
    """Call it after the imports, and before making anything that should be freed again.

    TensorFlow and Keras leave so many objects that each full collection takes about 0.3 s.
    """
    gc.collect()
    gc.freeze()
