"""The parts of check_gpu_kernels.py."""
