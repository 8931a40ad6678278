"""Shard dumps, checkpoints, exports and NVIDIA's file layouts."""
