"""The loops behind `fit`, `evaluate` and `predict`, and their callbacks."""
