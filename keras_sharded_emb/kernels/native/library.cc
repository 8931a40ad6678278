// All the native ops. They are one translation unit, because parsing TensorFlow's headers is most
// of the build.
#include "ops/disk.cc"
#include "ops/eviction.cc"
#include "ops/exchange.cc"
#include "ops/gradients.cc"
#include "ops/interaction.cc"
#include "ops/lookup.cc"
#include "ops/storage.cc"
#include "ops/string_keys.cc"
#include "ops/retrieval.cc"
