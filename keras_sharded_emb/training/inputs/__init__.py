"""The forms of data that `fit` takes, and their batches."""
