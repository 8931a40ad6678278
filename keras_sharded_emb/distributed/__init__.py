"""The job and its collectives. It is the only code that imports Horovod."""
