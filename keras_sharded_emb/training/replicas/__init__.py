"""Keeping the ranks' copies of the dense model equal."""
