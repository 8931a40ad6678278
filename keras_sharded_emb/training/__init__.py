"""Collective training: the optimizer wrapper, table updates and the fit loop."""
