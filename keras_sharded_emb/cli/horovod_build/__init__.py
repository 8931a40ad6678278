"""Builds a wheel of Horovod for the installed TensorFlow."""
