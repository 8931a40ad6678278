// The TensorFlow ops over the CUDA core. They see only its C interface, since TensorFlow's headers
// and nvcc's belong to different versions of CUDA.
#include "ops/gradients.cc"
#include "ops/index.cc"
#include "ops/lookup.cc"
#include "ops/routing.cc"
