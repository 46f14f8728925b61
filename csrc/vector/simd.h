// Vectors as wide as the hardware's. Every file in this folder is compiled once an instruction
// set, into the namespace NASC_ISA. None may use inline code from outside that namespace, the
// standard library's included: the linker could hand its AVX2 copy to the baseline.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#if __GNUC__ == 12 && defined(__AVX512F__)  // It warns about its own header.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define NASC_INLINE inline __attribute__((always_inline))
#define NASC_LAMBDA __attribute__((always_inline))
#define NASC_RARE __attribute__((noinline))  // Keeps an option's set-up out of the common path.
#define NASC_UNROLL _Pragma("GCC unroll 16")
#ifdef __clang__
#define NASC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define NASC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype((a) < (b)){__VA_ARGS__})
#endif

namespace nasc::NASC_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class E, int N>
struct Lanes {
  typedef E Type __attribute__((vector_size(N * sizeof(E))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// As many lanes of E as a vector of T has.
template <class T, class E = T>
using Vec = typename Lanes<E, kLanes<T>>::Type;
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});

template <class T>
NASC_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NASC_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr Index padded(Index count) {
  return (count + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

template <class T>
NASC_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Unaligned, and typed so that the compiler knows a store cannot change a pointer or a size.
template <class E, int N>
struct Unaligned {
  typedef E Type __attribute__((vector_size(N * sizeof(E)), aligned(sizeof(E))));
};

template <class T>
using AnyAddress = typename Unaligned<T, kLanes<T>>::Type;

NASC_INLINE Vec<float> load(const float* from) { return *(const AnyAddress<float>*)from; }
NASC_INLINE Vec<double> load(const double* from) { return *(const AnyAddress<double>*)from; }
NASC_INLINE void store(float* to, Vec<float> value) { *(AnyAddress<float>*)to = value; }
NASC_INLINE void store(double* to, Vec<double> value) { *(AnyAddress<double>*)to = value; }

// a b + c. The build turns contraction off, so each pass rounds a score the same way.
template <class V>
NASC_INLINE V fma(V a, V b, V c) {
  if constexpr (sizeof(a[0]) == sizeof(float)) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#endif
  }
  return a * b + c;
}

template <class V, class M>
NASC_INLINE V where(M mask, V value) {
  return V(mask & M(value));
}

// `sum + where(mask, value)`, which AVX-512 does in one step.
template <class V, class M>
NASC_INLINE V add_where(M mask, V value, V sum) {
  if constexpr (kVectorBytes == 64) return mask ? sum + value : sum;
  return sum + where(mask, value);
}

// `if_set` in the lanes where `sign` has its sign bit set.
template <class V>
NASC_INLINE V by_sign(V sign, V if_set, V if_clear) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(sign[0]) == sizeof(float)) return _mm256_blendv_ps(if_clear, if_set, sign);
#endif
  return decltype(sign < sign)(sign) < 0 ? if_set : if_clear;
}

// Lane i of the mask as bit i.
template <class T>
NASC_INLINE unsigned to_bits(Mask<T> mask) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == sizeof(float)) return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == sizeof(float)) return _mm256_movemask_ps(__m256(mask));
#endif
  unsigned bits = 0;
  for (int i = 0; i < kLanes<T>; ++i) bits |= mask[i] & (1 << i);
  return bits;
}

template <class T>
NASC_INLINE Mask<T> from_bits(unsigned bits) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == sizeof(float)) return Mask<T>(_mm512_movm_epi32(bits));
#endif
  Mask<T> lane_bit{};
  NASC_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) lane_bit[i] = 1 << i;
  return (lane_bit & static_cast<int>(bits)) == lane_bit;
}

template <class T>
NASC_INLINE Mask<T> first_lanes(int count) {
  return from_bits<T>((1u << count) - 1);
}

// Combines all lanes, and leaves the result in every lane.
template <class V, class Op>
NASC_INLINE V across(V v, Op op) {
  constexpr int lanes = sizeof(V) / sizeof(v[0]);
  if constexpr (lanes == 16) {
    v = op(v, NASC_SHUFFLE(v, v, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
    v = op(v, NASC_SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
    v = op(v, NASC_SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
    return op(v, NASC_SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
  } else if constexpr (lanes == 8) {
    v = op(v, NASC_SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = op(v, NASC_SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return op(v, NASC_SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
  } else if constexpr (lanes == 4) {
    v = op(v, NASC_SHUFFLE(v, v, 2, 3, 0, 1));
    return op(v, NASC_SHUFFLE(v, v, 1, 0, 3, 2));
  } else {
    return op(v, NASC_SHUFFLE(v, v, 1, 0));
  }
}

template <class V>
NASC_INLINE V lane_sum(V v) {
  return across(v, [](V a, V b) { return a + b; });
}

template <class V>
NASC_INLINE V lane_max(V v) {
  return across(v, [](V a, V b) { return a < b ? b : a; });
}

// In each four lanes: the sums of a's two pairs, then of b's.
template <class V>
NASC_INLINE V pair_sums(V a, V b) {
  constexpr int lanes = sizeof(V) / sizeof(a[0]);
  if constexpr (lanes == 16) {
    return NASC_SHUFFLE(a, b, 0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30) +
           NASC_SHUFFLE(a, b, 1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29, 31);
  } else if constexpr (lanes == 8) {
    return NASC_SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           NASC_SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  } else if constexpr (lanes == 4) {
    return NASC_SHUFFLE(a, b, 0, 2, 4, 6) + NASC_SHUFFLE(a, b, 1, 3, 5, 7);
  } else {
    return NASC_SHUFFLE(a, b, 0, 2) + NASC_SHUFFLE(a, b, 1, 3);
  }
}

// The same with groups of four lanes in the place of numbers.
template <class V>
NASC_INLINE V group_sums(V a, V b) {
  if constexpr (sizeof(V) / sizeof(a[0]) == 16) {
    return NASC_SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27) +
           NASC_SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15, 20, 21, 22, 23, 28, 29, 30, 31);
  } else {
    return NASC_SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) +
           NASC_SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Lane i < N of the result is the sum of v[i]'s lanes, added in one order whatever i and N are.
template <int N, class V>
NASC_INLINE V sum_each(const V* v) {
  constexpr int lanes = sizeof(V) / sizeof(v[0][0]);
  const auto two = [v](int i) NASC_LAMBDA {
    return i < N ? pair_sums(v[i], v[i + 1 < N ? i + 1 : i]) : V{};
  };
  const auto four = [two](int i)
                        NASC_LAMBDA { return i < N ? pair_sums(two(i), two(i + 2)) : V{}; };
  if constexpr (lanes == 2) {
    return two(0);
  } else if constexpr (lanes == 4) {
    return four(0);
  } else if constexpr (lanes == 8) {
    return group_sums(four(0), four(4));
  } else {
    return group_sums(group_sums(four(0), four(4)), N > 8 ? group_sums(four(8), four(12)) : V{});
  }
}

// Lane i of a, b, c and d from the four numbers at `from[i] + offset`.
template <class T>
NASC_INLINE void load_fours(const T* const* from, Index offset, Vec<T>& a, Vec<T>& b, Vec<T>& c,
                            Vec<T>& d) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == sizeof(float)) {
    __m512 four[4];
    NASC_UNROLL
    for (int i = 0; i < 4; ++i) {
      four[i] = _mm512_insertf32x8(
          _mm512_castps256_ps512(_mm256_loadu2_m128(from[i + 4] + offset, from[i] + offset)),
          _mm256_loadu2_m128(from[i + 12] + offset, from[i + 8] + offset), 1);
    }
    const __m512 low = _mm512_unpacklo_ps(four[0], four[1]);
    const __m512 high = _mm512_unpacklo_ps(four[2], four[3]);
    a = _mm512_shuffle_ps(low, high, 0x44);
    b = _mm512_shuffle_ps(low, high, 0xEE);
    const __m512 next_low = _mm512_unpackhi_ps(four[0], four[1]);
    const __m512 next_high = _mm512_unpackhi_ps(four[2], four[3]);
    c = _mm512_shuffle_ps(next_low, next_high, 0x44);
    d = _mm512_shuffle_ps(next_low, next_high, 0xEE);
    return;
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == sizeof(float)) {
    __m256 four[4];
    NASC_UNROLL
    for (int i = 0; i < 4; ++i)
      four[i] = _mm256_loadu2_m128(from[i + 4] + offset, from[i] + offset);
    const __m256 low = _mm256_unpacklo_ps(four[0], four[1]);
    const __m256 high = _mm256_unpacklo_ps(four[2], four[3]);
    a = _mm256_shuffle_ps(low, high, 0x44);
    b = _mm256_shuffle_ps(low, high, 0xEE);
    const __m256 next_low = _mm256_unpackhi_ps(four[0], four[1]);
    const __m256 next_high = _mm256_unpackhi_ps(four[2], four[3]);
    c = _mm256_shuffle_ps(next_low, next_high, 0x44);
    d = _mm256_shuffle_ps(next_low, next_high, 0xEE);
    return;
  }
#endif
  for (int i = 0; i < kLanes<T>; ++i) {
    a[i] = from[i][offset], b[i] = from[i][offset + 1];
    c[i] = from[i][offset + 2], d[i] = from[i][offset + 3];
  }
}

// Keeps the compiler from moving a value's arithmetic next to its use.
template <class V>
NASC_INLINE void pin([[maybe_unused]] V& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
}

// exp(x) for x <= 0 or NaN. Results that would be subnormal are zero. The N vectors go through each
// step together, since one alone would wait for its own results.
template <int N>
NASC_INLINE void exps_of_negative(Vec<float>* x) {
  using Bits = Vec<float, std::uint32_t>;
  const Vec<float> rounder = splat(12582912.0f);  // 1.5 * 2^23: adding it rounds to an integer.
  Vec<float> r[N], series[N];
  const auto each = [](Vec<float>* to, auto step) NASC_LAMBDA {
    NASC_UNROLL
    for (int i = 0; i < N; ++i) {
      to[i] = step(i);
      if (N > 1) pin(to[i]);
    }
  };
  each(series, [&](int i) NASC_LAMBDA { return fma(x[i], splat(1.44269504f), rounder); });
  each(r, [&](int i) NASC_LAMBDA {
    const Vec<float> n = series[i] - rounder;
    return fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x[i]));
  });
  Mask<float> counts[N];
  each(x, [&](int i) NASC_LAMBDA {
    counts[i] = ~(x[i] < -87.0f);
    return Vec<float>((Bits(series[i]) << 23) + 0x3F800000u);
  });
  each(series, [&](int) NASC_LAMBDA { return splat(1.0f / 5040); });
  constexpr float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  NASC_UNROLL
  for (float term : terms) {
    each(series, [&](int i) NASC_LAMBDA { return fma(series[i], r[i], splat(term)); });
  }
  each(x, [&](int i) NASC_LAMBDA { return where(counts[i], series[i] * x[i]); });
}

NASC_INLINE Vec<float> exp_of_negative(Vec<float> x) {
  exps_of_negative<1>(&x);
  return x;
}

NASC_INLINE Vec<double> exp_of_negative(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

// sigmoid(x) and sigmoid(-x), each accurate where it is small.
template <class V>
NASC_INLINE void sigmoids(V x, V& of_x, V& of_minus_x) {
  const V small = exp_of_negative(by_sign(x, x, -x)), high = 1 / (1 + small), low = small * high;
  of_x = by_sign(x, low, high);
  of_minus_x = by_sign(x, high, low);
}

}  // namespace nasc::NASC_ISA
