"""Benchmarks of the way from files and frames to tensors."""
