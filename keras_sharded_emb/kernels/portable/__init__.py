"""Kernels made of stock TensorFlow ops, for GPUs, exports and machines without a compiler."""
