"""`make gpu-check`: builds, checks and times the CUDA core with only nvcc, PyTorch and NumPy.

Nothing here imports `keras_sharded_emb`, since a machine with a GPU may lack TensorFlow.
"""
