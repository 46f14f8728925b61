// Loads and stores that convert between a tensor's dtype and the accumulation type.
#pragma once

#include "simd.h"

namespace nasc::NASC_ISA {

struct BFloat16 {
  std::uint16_t bits;
};
struct Half {
  std::uint16_t bits;
};

using Bits32 = Vec<float, std::uint32_t>;
using Bits16 = Vec<float, std::uint16_t>;

NASC_INLINE Bits32 load_bits(const void* from) {
#if defined(__AVX512F__)
  return Bits32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
#elif defined(__AVX2__)
  return Bits32(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#else
  Bits16 narrow;
  __builtin_memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Bits32);
#endif
}

NASC_INLINE void store_bits(void* to, Bits32 bits) {
  const Bits16 narrow = __builtin_convertvector(bits, Bits16);
  __builtin_memcpy(to, &narrow, sizeof narrow);
}

NASC_INLINE Vec<float> load(const BFloat16* from) { return Vec<float>(load_bits(from) << 16); }

NASC_INLINE void store(BFloat16* to, Vec<float> value) {
  const Bits32 bits = Bits32(value), nearest_even = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  store_bits(to, value == value ? nearest_even : Bits32{} + 0x7FC0u);
}

NASC_INLINE Vec<float> load(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
  const Bits32 bits = load_bits(from), size = bits & 0x7FFFu;
  const Bits32 normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7F800000u;
  const Bits32 subnormal = Bits32(Vec<float>(size | 0x3F000000u) - 0.5f);
  const Bits32 wide = size >= 0x7C00u ? special : size < 0x400u ? subnormal : normal;
  return Vec<float>(wide | ((bits & 0x8000u) << 16));
#endif
}

NASC_INLINE void store(Half* to, Vec<float> value) {
#if defined(__AVX512F__)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits32 bits = Bits32(value), size = bits & 0x7FFFFFFFu;
  const Bits32 normal = (size - (112u << 23) + 0xFFFu + ((size >> 13) & 1u)) >> 13;
  // Beside 0.5 a float's last bit is worth a subnormal half's, so the addition does the rounding.
  const Bits32 subnormal = Bits32(Vec<float>(size) + 0.5f) - 0x3F000000u;
  const Bits32 special = size > 0x7F800000u ? Bits32{} + 0x7E00u : Bits32{} + 0x7C00u;
  const Bits32 narrow = size >= (143u << 23) ? special : size < (113u << 23) ? subnormal : normal;
  store_bits(to, narrow | ((bits >> 16) & 0x8000u));
#endif
}

// The first `count` lanes, and zeros. `end` is the end of the tensor that `from` points into.
template <class T, class Stored>
NASC_INLINE Vec<T> load_part(const Stored* from, int count, const Stored* end) {
  if (__builtin_expect(end - from >= kLanes<T>, 1)) return where(first_lanes<T>(count), load(from));
  Stored lanes[kLanes<T>] = {};
  for (int i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
}

template <class T, class Stored>
NASC_INLINE void store_part(Stored* to, int count, Vec<T> value) {
  Stored lanes[kLanes<T>];
  store(lanes, value);
  int done = 0;
  NASC_UNROLL
  for (int step = kLanes<T> / 2; step > 0; step /= 2) {
    if (!(count & step)) continue;
    __builtin_memcpy(to + done, lanes + done, step * sizeof(Stored));
    done += step;
  }
}

// Calls `use` with the array's data, typed as it is stored.
template <class T, class Use>
NASC_INLINE void with_stored(const Array& array, Use use) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (array.dtype == Dtype::bf16) return use(static_cast<BFloat16*>(array.data));
    if (array.dtype == Dtype::f16) return use(static_cast<Half*>(array.data));
  }
  use(static_cast<T*>(array.data));
}

}  // namespace nasc::NASC_ISA
