"""The collective loops behind `fit`, `evaluate` and `predict`."""
