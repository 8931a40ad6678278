"""Reliance on what Keras and TensorFlow do not promise. `tests/test_internals.py` pins each."""
