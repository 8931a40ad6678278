"""Kernels for tables on NVIDIA GPUs: a core in CUDA, and TensorFlow ops over it."""
