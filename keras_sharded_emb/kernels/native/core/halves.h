// Rows that are held in 16 bits. Arithmetic is always in float32.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cmath>
#include <cstring>

#include "lanes.h"

namespace kse {

// In the order of STORAGE_DTYPES in specs/layout.py.
enum Format { kFloat32, kFloat16, kBfloat16, kFormatCount };

struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

constexpr int64_t ValueBytes(Format format) { return format == kFloat32 ? 4 : 2; }

// Calls body with a value of the format's type.
template <typename Body>
void WithElement(Format format, Body&& body) {
  format == kFloat32 ? body(float{}) : format == kFloat16 ? body(Float16{}) : body(Bfloat16{});
}

// The random bits for one row in one step. Column c gets the top of `start + c * stride`, which is
// uniform, and independent for any two columns. See kernels/portable/rounding.py.
struct Noise {
  uint32_t start, stride;
};

template <int kLanes>
struct Conversions {
  using Vector = typename Lanes<kLanes>::Vector;
  using Words = typename Lanes<kLanes>::Words;
  using Shorts = typename Lanes<kLanes>::Shorts;
  struct __attribute__((packed, may_alias)) Unaligned {
    Shorts lanes;
  };
  // Float16's smallest normal value, and the difference between the two types' exponents.
  static constexpr float kLeastNormal = 0x1p-14f;
  static constexpr uint32_t kRebias = 127 - 15;

  static KSE_INLINE Vector Load(const float* at) { return Lanes<kLanes>::Load(at); }
  static KSE_INLINE Vector Load(const Bfloat16* at) { return Vector(Widened(at) << 16); }
  static KSE_INLINE Vector Load(const Float16* at) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return _mm512_cvtph_ps(__m256i(Raw(at)));
#endif
#if defined(__F16C__)
    if constexpr (kLanes == 8) return _mm256_cvtph_ps(__m128i(Raw(at)));
#endif
    const Words bits = Widened(at), exponent = bits & 0x7C00;
    const Words normal = ((bits & 0x7FFF) << 13) + (kRebias << 23);
    const Words small = Words(Vector(normal + (1 << 23)) - kLeastNormal);
    const Words size = exponent == 0 ? small : exponent == 0x7C00 ? normal | 0x7F800000 : normal;
    return Vector(size | (bits & 0x8000) << 16);
  }

  // These round up or down at random, without bias, and return what is now held.
  static KSE_INLINE Vector Store(float* at, Vector values, Noise, int64_t) {
    Lanes<kLanes>::Store(at, values);
    return values;
  }
  static KSE_INLINE Vector Store(Bfloat16* at, Vector values, Noise noise, int64_t column) {
    const Words moved = Words(values) + (Draw(noise, column) >> 16);
    const Words bits = values != values ? Words{} + 0x7FC00000 : moved & 0xFFFF0000;
    Put(at, Narrowed(bits >> 16));
    return Vector(bits);
  }
  static KSE_INLINE Vector Store(Float16* at, Vector values, Noise noise, int64_t column) {
    // Adding the least normal value gives a smaller one the same spacing as its own.
    const Vector size = Vector(Words(values) & 0x7FFFFFFF);
    const Vector lift = size < kLeastNormal ? Vector{} + kLeastNormal : Vector{};
    const Words moved = Words(size + lift) + (Draw(noise, column) >> 19);
#if defined(__F16C__)
    if constexpr (kLanes >= 8) {
      const Words sized = Words(Vector(moved & ~0x1FFF) - lift);
      const Vector exact = size != size ? values : Vector(sized | (Words(values) & 0x80000000));
#if defined(__AVX512F__)
      if constexpr (kLanes == 16) Put(at, Shorts(_mm512_cvtps_ph(exact, 0)));
#endif
      if constexpr (kLanes == 8) Put(at, Shorts(_mm256_cvtps_ph(exact, 0)));
      return Load(at);
    }
#endif
    const Words finite = (moved >> 13) - (kRebias << 10) - (lift > 0 ? Words{} + 1024 : Words{});
    const Words bits = size != size      ? Words{} + 0x7E00
                       : finite < 0x7C00 ? finite
                                         : Words{} + 0x7C00;
    Put(at, Narrowed(bits | (Words(values) >> 16 & 0x8000)));
    return Load(at);
  }

 private:
  static KSE_INLINE Shorts Raw(const void* at) { return static_cast<const Unaligned*>(at)->lanes; }
  static KSE_INLINE void Put(void* at, Shorts bits) { static_cast<Unaligned*>(at)->lanes = bits; }

  // GCC 12 converts a whole vector in two halves.
  static KSE_INLINE Words Widened(const void* at) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return Words(_mm512_cvtepu16_epi32(__m256i(Raw(at))));
#endif
#if defined(__AVX2__)
    if constexpr (kLanes == 8) return Words(_mm256_cvtepu16_epi32(__m128i(Raw(at))));
#endif
    return __builtin_convertvector(Raw(at), Words);
  }

  static KSE_INLINE Shorts Narrowed(Words bits) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return Shorts(_mm512_cvtepi32_epi16(__m512i(bits)));
#endif
    return __builtin_convertvector(bits, Shorts);
  }

  static KSE_INLINE Words Draw(Noise noise, int64_t column) {
    Words lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    return lanes * noise.stride + (noise.start + uint32_t(column) * noise.stride);
  }
};

// Rounds to the nearest value, and to an even one on a tie.
inline void StoreNearest(float* at, float value) { *at = value; }

inline void StoreNearest(Bfloat16* at, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  at->bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline void StoreNearest(Float16* at, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(bits));
  const uint32_t size = bits & 0x7FFFFFFF;
  const uint32_t normal = ((size + 0xFFF + (size >> 13 & 1)) >> 13) - ((127 - 15) << 10);
  const uint32_t held = value != value ? 0x7E00
                        : std::abs(value) < 0x1p-14f ? std::lrint(std::abs(value) * 0x1p24f)
                                                     : std::min<uint32_t>(normal, 0x7C00);
  at->bits = held | (bits >> 16 & 0x8000);
}

}  // namespace kse
