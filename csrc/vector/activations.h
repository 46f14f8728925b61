// Activations and their derivatives on a run of whole vectors, each accurate where it is small.
// The exponentials take a loop of their own, in which several vectors advance together.
#pragma once

#include "../messages.h"
#include "simd.h"

namespace nasc::NASC_ISA {

constexpr int kTogether = 4;

// Cache lines that will soon be read. Asked for all at once they would stall the core, so the
// loops here ask for one with each vector.
struct Wanted {
  NASC_INLINE void fetch_one() {
    if (next < end) __builtin_prefetch(*next++);
  }

  const char *const *next, *const *end;
};

// exp(x) in place, for x <= 0 or NaN.
template <class T>
NASC_RARE Wanted exponentiate(T* x, Index count, Wanted wanted = {}) {
  constexpr int W = kLanes<T>;
  Index c = 0;
  if constexpr (sizeof(T) == sizeof(float)) {
    for (Vec<T> run[kTogether]; c + kTogether * W <= count; c += kTogether * W) {
      NASC_UNROLL
      for (int i = 0; i < kTogether; ++i) run[i] = load(x + c + i * W), wanted.fetch_one();
      exps_of_negative<kTogether>(run);
      NASC_UNROLL
      for (int i = 0; i < kTogether; ++i) store(x + c + i * W, run[i]);
    }
  }
  for (; c < count; c += W) store(x + c, exp_of_negative(load(x + c)));
  return wanted;
}

// The highest power's term comes first.
template <class V, int N>
NASC_INLINE V polynomial(V x, const float (&terms)[N]) {
  V sum = splat(terms[0]);
  NASC_UNROLL
  for (int i = 1; i < N; ++i) sum = fma(sum, x, splat(terms[i]));
  return sum;
}

template <class V, class Function>
NASC_INLINE V by_lane(V x, Function function) {
  for (unsigned i = 0; i < sizeof(V) / sizeof(x[0]); ++i) x[i] = function(x[i]);
  return x;
}

template <class V>
NASC_INLINE V minus_abs(V x) {
  return by_sign(x, x, -x);
}

template <class V>
struct Sigmoids {
  // `small` is exp(-|x|).
  NASC_INLINE Sigmoids(V x, V small) {
    const V high = 1 / (1 + small);
    low = small * high, up = by_sign(x, low, high), down = by_sign(x, high, low);
  }

  V up, down, low;  // sigmoid(x), sigmoid(-x), and the lesser, which has the lesser error.
};

// tanh(z), where `low` is sigmoid(-2 |z|). Near 0 the difference would cancel, and a least-squares
// fit is within 6e-9 of the value.
NASC_INLINE Vec<float> tanh_of(Vec<float> z, Vec<float> low) {
  constexpr float terms[] = {-0.0056474593f, 0.020588653f, -0.0537245666f, 0.133312635f,
                             -0.333332753f};
  const Vec<float> s = z * z;
  return s < 0.4f ? fma(z * s, polynomial(s, terms), z)
                  : by_sign(z, low + low - 1, 1 - (low + low));
}

NASC_INLINE Vec<double> tanh_of(Vec<double> z, Vec<double>) {
  return by_lane(z, [](double x) { return __builtin_tanh(x); });
}

// The normal distribution's share below z, where `bell` is exp(-z^2 / 2). Within 1 it is Taylor's
// series. Beyond, the tail over the bell is a least-squares fit, within 4e-8 of its value.
NASC_INLINE Vec<float> normal_share(Vec<float> z, Vec<float> bell) {
  constexpr float near[] = {-4.12266741e-8f, 6.65969352e-7f, -9.44465626e-6f, 1.15434688e-4f,
                            -1.18732822e-3f, 9.97355701e-3f, -6.64903801e-2f, 0.398942280f};
  constexpr float far[] = {-0.0295296554f, 0.145783439f,   -0.259327978f,
                           0.163135499f,   -0.0257086046f, 0.106547907f,
                           0.119586177f,   0.139893457f,   0.139619738f};
  const Vec<float> s = z * z, t = 1 / fma(minus_abs(z), splat(-0.35f), splat(1.0f));
  const Vec<float> tail = polynomial(t, far) * t * bell;
  return s < 1 ? fma(z, polynomial(s, near), splat(0.5f)) : by_sign(z, tail, 1 - tail);
}

NASC_INLINE Vec<double> normal_share(Vec<double> z, Vec<double>) {
  return by_lane(z, [](double x) { return 0.5 * __builtin_erfc(x * -0.70710678118654752); });
}

// exp(z) - 1 for z <= 0, where `power` is exp(z).
NASC_INLINE Vec<float> expm1_of(Vec<float> z, Vec<float> power) {
  constexpr float terms[] = {1.0f / 362880, 1.0f / 40320, 1.0f / 5040, 1.0f / 720,
                             1.0f / 120,    1.0f / 24,    1.0f / 6,    0.5f};
  return z > -0.7f ? fma(z * z, polynomial(z, terms), z) : power - 1;
}

NASC_INLINE Vec<double> expm1_of(Vec<double> z, Vec<double>) {
  return by_lane(z, [](double x) { return __builtin_expm1(x); });
}

// log(1 + u) for u from 0 to 1. That is 2 atanh(s) for s = u / (2 + u), and 2 s is u - s u.
NASC_INLINE Vec<float> log1p_of(Vec<float> u) {
  constexpr float terms[] = {2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9,
                             2.0f / 7,  2.0f / 5,  2.0f / 3};
  const Vec<float> s = u / (2 + u), square = s * s;
  return fma(s, fma(square, polynomial(square, terms), -u), u);
}

NASC_INLINE Vec<double> log1p_of(Vec<double> u) {
  return by_lane(u, [](double x) { return __builtin_log1p(x); });
}

// Replaces `values` with their activations. It does nothing for the identity, or for ReLU,
// which costs too little for a loop of its own.
template <class T>
NASC_RARE Wanted activate(const Activation& act, T* values, T* slopes, Index count, Wanted wanted) {
  using V = Vec<T>;
  constexpr int W = kLanes<T>;
  const V one = splat<T>(1), factor = splat<T>(act.slope), threshold = splat<T>(act.threshold);
  // `step(z, slope)` gives the activation.
  const auto each = [&](auto step) NASC_LAMBDA {
    for (Index c = 0; c < count; c += W) {
      V slope = load(slopes + c);
      store(values + c, step(load(values + c), slope)), store(slopes + c, slope);
      wanted.fetch_one();
    }
    return wanted;
  };
  // The same, with exp(exponent(z)) in `slope` at first.
  const auto after_exp = [&](auto exponent, auto step) NASC_LAMBDA {
    for (Index c = 0; c < count; c += W) store(slopes + c, exponent(load(values + c)));
    wanted = exponentiate(slopes, count, wanted);
    return each(step);
  };
  const auto of_sigmoid = [](V z) NASC_LAMBDA { return minus_abs(z); };
  switch (act.kind) {
    case Activation::kLeakyRelu:
      return each([=](V z, V& slope) NASC_LAMBDA { return z * (slope = z > 0 ? one : factor); });
    case Activation::kSquare:
      return each([](V z, V& slope) NASC_LAMBDA { return slope = z + z, z * z; });
    case Activation::kSigmoid:
      return after_exp(of_sigmoid, [](V z, V& slope) NASC_LAMBDA {
        const Sigmoids<V> s(z, slope);
        slope = s.low * (1 - s.low);
        return s.up;
      });
    case Activation::kSilu:
      return after_exp(of_sigmoid, [](V z, V& slope) NASC_LAMBDA {
        const Sigmoids<V> s(z, slope);
        slope = s.up * (1 + z * s.down);
        return z * s.up;
      });
    case Activation::kTanh:
      return after_exp([](V z) NASC_LAMBDA { return minus_abs(z + z); },
                       [=](V z, V& slope) NASC_LAMBDA {
                         const V low = slope / (1 + slope), value = tanh_of(z, low);
                         slope = z * z < T(0.4) ? fma(-value, value, one) : 4 * low * (1 - low);
                         return value;
                       });
    case Activation::kGelu:
      return after_exp([](V z) NASC_LAMBDA { return z * z * T(-0.5); },
                       [](V z, V& slope) NASC_LAMBDA {
                         const V share = normal_share(z, slope);
                         slope = fma(z, slope * T(0.39894228040143268), share);
                         return z * share;
                       });
    case Activation::kGeluTanh: {  // z sigmoid(linear z + cubic z^3)
      const V linear = splat<T>(1.5957691216057307), cubic = splat<T>(0.071354816272600249);
      return after_exp([=](V z) NASC_LAMBDA { return minus_abs(z) * fma(z * z, cubic, linear); },
                       [=](V z, V& slope) NASC_LAMBDA {
                         const Sigmoids<V> s(z, slope);
                         const V flat = z * (s.low * (1 - s.low));  // It is 0 before z^2 overflows.
                         slope = fma(flat * z, z * (3 * cubic), fma(flat, linear, s.up));
                         return z * s.up;
                       });
    }
    case Activation::kElu:
      return after_exp(of_sigmoid, [=](V z, V& slope) NASC_LAMBDA {
        const V below = expm1_of(z, slope) * factor;
        slope = z > 0 ? one : slope * factor;
        return z > 0 ? z : below;
      });
    case Activation::kSoftplus:
      return after_exp([=](V z) NASC_LAMBDA { return minus_abs(z * factor); },
                       [=](V z, V& slope) NASC_LAMBDA {
                         const V y = z * factor, rest = log1p_of(slope) / factor;
                         slope = y > threshold ? one : Sigmoids<V>(y, slope).up;
                         return y > threshold ? z : where(y > 0, z) + rest;
                       });
  }
  return wanted;
}

}  // namespace nasc::NASC_ISA
