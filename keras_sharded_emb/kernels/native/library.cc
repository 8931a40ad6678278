// One translation unit, because parsing TensorFlow's headers is most of the build.
#include "ops/disk.cc"
#include "ops/exchange.cc"
#include "ops/gradients.cc"
#include "ops/lookup.cc"
#include "ops/storage.cc"
#include "ops/texts.cc"
#include "ops/retrieval.cc"
