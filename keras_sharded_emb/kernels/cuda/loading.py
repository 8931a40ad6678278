"""Building, loading and checking the CUDA kernels for this process's GPU."""

from keras_sharded_emb.kernels.cuda import build
from keras_sharded_emb.kernels.cuda.first_use import first_difference
from keras_sharded_emb.kernels.cuda.kernels import CudaKernels
from keras_sharded_emb.kernels.native.build import BuildError


def checked_kernels() -> CudaKernels:
    kernels = open_kernels()
    if difference := first_difference(kernels, kernels.device):
        raise BuildError(
            f"their {difference} differ from those of the portable kernels, so they must not "
            "train. Please report this, with the output of `keras-sharded-emb doctor`"
        )
    return kernels


def open_kernels() -> CudaKernels:
    if not (architectures := build.visible_architectures()):
        raise BuildError(
            'TensorFlow sees no NVIDIA GPU. Install "tensorflow[and-cuda]", and check '
            "CUDA_VISIBLE_DEVICES"
        )
    return CudaKernels(build.library_path(architectures))
