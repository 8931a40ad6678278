"""Following the batch axis through a trace, to learn whether it keeps examples apart."""
