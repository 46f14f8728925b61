// Propagation of 1 to 4 or of 8 fp32 channels, where a row's fixed costs outweigh its arithmetic. A
// thread owns whole rows, or pieces of a hub. It takes four entries at a time, with four sums, so
// that short rows need no branch that depends on their length and long ones no wait for a sum.
#pragma once

#include "sweep.h"

namespace nasc::NASC_ISA::narrow {

// An x of more values than this outgrows a core's cache, and is requested so many entries ahead.
constexpr Index kCachedValues = 1 << 17, kAhead = 32;

template <int kWidth, bool kHasValues>
class Propagate {
  static constexpr int kState = kWidth > 4 ? 8 : 4;
  using Row = typename Lanes<float, kState>::Type;
  using Anywhere = typename Unaligned<float, kState>::Type;

 public:
  explicit Propagate(const PropagateArgs& a)
      : col_(a.csr.col),
        values_(static_cast<const float*>(a.values.data)),
        x_(static_cast<const float*>(a.x.data)),
        bias_(a.bias.data ? read(static_cast<const float*>(a.bias.data)) : Row{}),
        addend_(static_cast<const float*>(a.addend.data)),
        out_(static_cast<float*>(a.out.data)),
        addend_rows_(a.addend.size / kWidth),
        last_request_(a.x.size > kCachedValues ? a.csr.rowptr[a.csr.rows] - kAhead - 4 : -1),
        scale_(a.scale),
        addend_scale_(a.addend_scale) {}

  static Index state_size(const PropagateArgs&) { return kState; }
  static float* place(Index, float* state) { return state; }

  NASC_INLINE void gather(Index, Index begin, Index end, float* state) const {
    Row sums[4] = {};
    for (; begin + 4 < end; begin += 4) {
      request_after(begin);
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += term(begin + i);
    }
    if (end > 0) {  // An empty row reads the entry before it, and leaves it out.
      request_after(begin);
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto counts = typename Lanes<int, kState>::Type{} - int(begin + i < end);
        sums[i] += where(counts, term(smaller(begin + i, end - 1)));
      }
    }
    *(Anywhere*)state = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  void merge(float* state, const float* other) const {
    *(Anywhere*)state += *(const Anywhere*)other;
  }

  NASC_INLINE void finish(Index row, const float* state, float*) const {
    Row sum = *(const Anywhere*)state * scale_ + bias_;
    if (row < addend_rows_) sum += addend_scale_ * read(addend_ + row * kWidth);
    __builtin_memcpy(out_ + row * kWidth, &sum, kWidth * sizeof(float));
  }

 private:
  static NASC_INLINE Row read(const float* at) {
    if constexpr (kWidth == kState) return *(const Anywhere*)at;
    return Row{at[0], kWidth > 1 ? at[1] : 0, kWidth > 2 ? at[2] : 0};
  }

  NASC_INLINE Row term(Index entry) const {
    const Row row = read(x_ + Index(col_[entry]) * kWidth);
    return kHasValues ? values_[entry] * row : row;
  }

  NASC_INLINE void request_after(Index entry) const {
    if (entry > last_request_) return;
    NASC_UNROLL
    for (int i = 0; i < 4; ++i) __builtin_prefetch(x_ + Index(col_[entry + kAhead + i]) * kWidth);
  }

  const std::int32_t* const col_;
  const float *const values_, *const x_;
  const Row bias_;
  const float* const addend_;
  float* const out_;
  const Index addend_rows_, last_request_;
  const float scale_, addend_scale_;
};

template <int kWidth>
bool run_at(const PropagateArgs& a, int threads) {
  if constexpr (kWidth <= kLanes<float>) {
    if (a.width != kWidth) return false;
    const Layout<float> layout(kWidth);
    a.values.data ? sweep_sparse<float, Propagate<kWidth, true>>(a, a.csr, layout, threads)
                  : sweep_sparse<float, Propagate<kWidth, false>>(a, a.csr, layout, threads);
    return true;
  }
  return false;
}

// Returns whether it has taken the call.
inline bool propagate(const PropagateArgs& a, int threads) {
  const auto is_fp32 = [](const Array& array) { return array.dtype == Dtype::f32; };
  if (!is_fp32(a.x) || !is_fp32(a.addend) || !is_fp32(a.out)) return false;
  return run_at<1>(a, threads) || run_at<2>(a, threads) || run_at<3>(a, threads) ||
         run_at<4>(a, threads) || run_at<8>(a, threads);
}

}  // namespace nasc::NASC_ISA::narrow
