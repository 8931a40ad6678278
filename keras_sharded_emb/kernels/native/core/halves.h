// Loads and stores rows that are held in 16 bits, in the processor's vectors.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cmath>
#include <cstring>

#include "lanes.h"
#include "shared/formats.h"

namespace kse {

// Calls body with a value of the format's type.
template <typename Body>
void WithElement(Format format, Body&& body) {
  if (format == kFloat32) {
    body(float{});
  } else if (format == kFloat16) {
    body(Float16{});
  } else {
    body(Bfloat16{});
  }
}

// Loads and stores `kLanes` neighbouring values of a row of any format, as a vector of floats.
template <int kLanes>
struct Conversions {
  using Vector = typename Lanes<kLanes>::Vector;
  using Words = typename Lanes<kLanes>::Words;
  using Shorts = typename Lanes<kLanes>::Shorts;
  struct __attribute__((packed, may_alias)) Unaligned {
    Shorts lanes;
  };
  using H = Halves<Vector, Words>;

  static KSE_INLINE Vector Load(const float* at) { return Lanes<kLanes>::Load(at); }
  static KSE_INLINE Vector Load(const Bfloat16* at) { return H::FromBfloat16(Widened(at)); }
  static KSE_INLINE Vector Load(const Float16* at) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return _mm512_cvtph_ps(__m256i(Raw(at)));
#endif
#if defined(__F16C__)
    if constexpr (kLanes == 8) return _mm256_cvtph_ps(__m128i(Raw(at)));
#endif
    return H::FromFloat16(Widened(at));
  }

  // Each Store writes the values, and returns them as they are now held. For 16 bits it rounds up
  // or down at random, without bias. `column` is that of the first value.
  static KSE_INLINE Vector Store(float* at, Vector values, Noise, int64_t) {
    Lanes<kLanes>::Store(at, values);
    return values;
  }
  static KSE_INLINE Vector Store(Bfloat16* at, Vector values, Noise noise, int64_t column) {
    const Words bits = H::ToBfloat16(values, Draw(noise, column));
    Put(at, Narrowed(bits));
    return H::FromBfloat16(bits);
  }
  static KSE_INLINE Vector Store(Float16* at, Vector values, Noise noise, int64_t column) {
#if defined(__F16C__)
    if constexpr (kLanes >= 8) {
      const auto moved = H::Move(values, Draw(noise, column));
      const Words size = Words(Vector(moved.bits & ~0x1FFF) - moved.lift);
      const Vector exact = values != values ? values : Vector(size | (Words(values) & 0x80000000));
#if defined(__AVX512F__)
      if constexpr (kLanes == 16) Put(at, Shorts(_mm512_cvtps_ph(exact, 0)));
#endif
      if constexpr (kLanes == 8) Put(at, Shorts(_mm256_cvtps_ph(exact, 0)));
      return Load(at);
    }
#endif
    Put(at, Narrowed(H::ToFloat16(values, Draw(noise, column))));
    return Load(at);
  }

  // Each Nearest returns the nearest values that a row of its type can hold, as StoreNearest does.
  static KSE_INLINE Vector Nearest(const float*, Vector values) { return values; }
  static KSE_INLINE Vector Nearest(const Bfloat16*, Vector values) {
    const Words bits = Words(values), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return values != values ? values : Vector(rounded);
  }
  static KSE_INLINE Vector Nearest(const Float16*, Vector values) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return _mm512_cvtph_ps(_mm512_cvtps_ph(values, 0));
#endif
#if defined(__F16C__)
    if constexpr (kLanes == 8) return _mm256_cvtph_ps(_mm256_cvtps_ph(values, 0));
#endif
    Float16 held[kLanes];
    for (int i = 0; i < kLanes; ++i) StoreNearest(held + i, values[i]);
    return Load(held);
  }

  // Each StoreRounded writes the values that Nearest gives.
  static KSE_INLINE void StoreRounded(float* at, Vector values) { Lanes<kLanes>::Store(at, values); }
  template <typename Half>
  static KSE_INLINE void StoreRounded(Half* at, Vector values) {
    // Without noise, Store cuts off the low bits, and these values have none.
    Store(at, Nearest(at, values), Noise{}, 0);
  }

 private:
  // These two load and store 16-bit lanes at any alignment.
  static KSE_INLINE Shorts Raw(const void* at) { return static_cast<const Unaligned*>(at)->lanes; }
  static KSE_INLINE void Put(void* at, Shorts bits) { static_cast<Unaligned*>(at)->lanes = bits; }

  // Loads 16-bit lanes into 32-bit ones. The intrinsics are there because GCC 12 converts a whole
  // vector in two halves.
  static KSE_INLINE Words Widened(const void* at) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return Words(_mm512_cvtepu16_epi32(__m256i(Raw(at))));
#endif
#if defined(__AVX2__)
    if constexpr (kLanes == 8) return Words(_mm256_cvtepu16_epi32(__m128i(Raw(at))));
#endif
    return __builtin_convertvector(Raw(at), Words);
  }

  // Returns the low 16 bits of each lane.
  static KSE_INLINE Shorts Narrowed(Words bits) {
#if defined(__AVX512F__)
    if constexpr (kLanes == 16) return Shorts(_mm512_cvtepi32_epi16(__m512i(bits)));
#endif
    return __builtin_convertvector(bits, Shorts);
  }

  // Returns the random bits for the lanes from `column` on.
  static KSE_INLINE Words Draw(Noise noise, int64_t column) {
    Words lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    return lanes * noise.stride + noise.At(column);
  }
};

}  // namespace kse
