"""Applying a step's gradients: the dense ones on every rank, a table's on its owners."""
