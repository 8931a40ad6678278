"""Benchmarks of `keras-sharded-emb serve`, all on loopback."""
