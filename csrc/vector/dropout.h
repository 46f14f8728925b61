// The dropout hash of nasc_kernels/backends/reference/dropout.py.
#pragma once

#include "simd.h"

namespace nasc::NASC_ISA {

template <class T>
using Hash = Vec<T, std::uint32_t>;

constexpr std::uint32_t kColumnStep = 0x9E3779B9u;

template <class U>
NASC_INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// A row's key from the halves of its number. Column c hashes `key + c * kColumnStep`.
template <class U>
NASC_INLINE U row_key(const Dropout& dropout, U low, U high) {
  const auto seed_low = std::uint32_t(dropout.seed), seed_high = std::uint32_t(dropout.seed >> 32);
  return scramble<U>(scramble<U>(low ^ seed_low) + high + seed_high);
}

template <class T>
NASC_INLINE Mask<T> survives(std::uint32_t threshold, Hash<T> counter) {
  const auto top = Vec<T, std::int32_t>(scramble(counter) >> 8);
  return __builtin_convertvector(top > std::int32_t(threshold) - 1, Mask<T>);
}

}  // namespace nasc::NASC_ISA
