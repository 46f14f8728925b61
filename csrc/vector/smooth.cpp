// out = act(z) + shift, or act's first or second derivative, times up to two factors. A thread owns
// runs of elements. With p = sigmoid(z) and q = sigmoid(-z):
//
//   softplus   max(z, 0) + log(1 + exp(-|z|))     p              p q
//   silu       z p                                p (1 + z q)    p q (2 + z (q - p))
#include "../filters.h"
#include "activations.h"
#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

constexpr Index kRun = 1 << 15;
constexpr int kLinearFrom = 20;  // Above it, torch's softplus is z.

// `small` is exp(-|z|).
template <int kAct, int kOrder, class V>
NASC_INLINE V derivative(V z, V small) {
  if constexpr (kAct == SmoothArgs::kSoftplus) {
    small = where(~(z > kLinearFrom), small);
    if (kOrder == 0) return by_sign(z, V{}, z) + log1p_of(small);
  }
  const Sigmoids<V> both(z, small);
  const V p = both.up, q = both.down;
  if constexpr (kAct == SmoothArgs::kSoftplus) return kOrder == 1 ? p : p * q;
  return kOrder == 0 ? z * p : kOrder == 1 ? p * (1 + z * q) : p * q * (2 + z * (q - p));
}

template <class T, int kAct, int kOrder>
NASC_INLINE void step(const T* z, const T* first, const T* second, T shift, Index at, T* out) {
  constexpr int W = kLanes<T>;
  Vec<T> small[kTogether];
  NASC_UNROLL
  for (int i = 0; i < kTogether; ++i) {
    const Vec<T> x = load(z + at + i * W);
    small[i] = minus_abs(x);
    if constexpr (sizeof(T) > sizeof(float)) small[i] = exp_of_negative(small[i]);
  }
  if constexpr (sizeof(T) == sizeof(float)) exps_of_negative<kTogether>(small);
  NASC_UNROLL
  for (int i = 0; i < kTogether; ++i, at += W) {
    Vec<T> value = derivative<kAct, kOrder>(load(z + at), small[i]);
    if (kOrder == 0) value += shift;
    if (first) value *= load(first + at);
    store(out + at, second ? value * load(second + at) : value);
  }
}

template <class T, int kAct, int kOrder>
void run(const SmoothArgs& a, Index at, Index end) {
  constexpr Index kStep = kTogether * kLanes<T>;
  const T *const z = static_cast<T*>(a.z.data), *const first = static_cast<T*>(a.first.data);
  const T *const second = static_cast<T*>(a.second.data), shift = a.shift;
  T* const out = static_cast<T*>(a.out.data);
  for (; at + kStep <= end; at += kStep) step<T, kAct, kOrder>(z, first, second, shift, at, out);
  if (at == end) return;
  T rest[4][kStep] = {};
  for (Index i = at; i < end; ++i) {
    rest[0][i - at] = z[i];
    rest[1][i - at] = first ? first[i] : 1, rest[2][i - at] = second ? second[i] : 1;
  }
  step<T, kAct, kOrder>(rest[0], rest[1], rest[2], shift, 0, rest[3]);
  for (Index i = at; i < end; ++i) out[i] = rest[3][i - at];
}

}  // namespace

void smooth(const SmoothArgs& a, int threads) {
  with_wide(a.z, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kSoftplus = SmoothArgs::kSoftplus, kSilu = SmoothArgs::kSilu;
    using Run = void (*)(const SmoothArgs&, Index, Index);
    const Run runs[][3] = {{run<T, kSoftplus, 0>, run<T, kSoftplus, 1>, run<T, kSoftplus, 2>},
                           {run<T, kSilu, 0>, run<T, kSilu, 1>, run<T, kSilu, 2>}};
    share_out<T, SmoothArgs>(
        a, (a.z.size + kRun - 1) / kRun, 0, threads, [&](const SmoothArgs& own, Index i, T*) {
          runs[a.act][a.order](own, i * kRun, smaller(a.z.size, (i + 1) * kRun));
        });
  });
}

}  // namespace nasc::NASC_ISA
