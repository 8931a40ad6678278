"""The only code that imports Horovod."""
