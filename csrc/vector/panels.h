// Propagation of wide fp32 rows, a panel of 32 channels at a time. A packed panel of all the
// sources stays in a cache that their whole rows outgrow. The sums are those of gather.h, bit for
// bit.
#pragma once

#include "gather.h"

namespace nasc::NASC_ISA::panels {

constexpr int W = kLanes<float>, kWidth = 32, kVectors = kWidth / W, kAhead = 16;

// The channels from `start` on, of which the last panel may have fewer than `kWidth`.
struct Panel {
  const PropagateArgs& all;
  Index start, count;

  NASC_INLINE float* in(const Array& array, Index row) const {
    return static_cast<float*>(array.data) + row * all.width + start;
  }

  // A short panel passes through `spare`.
  NASC_INLINE const float* read(const Array& array, Index row, float* spare) const {
    if (count == kWidth) return in(array, row);
    __builtin_memcpy(spare, in(array, row), count * sizeof(float));
    return spare;
  }
};

struct Pack {
  explicit Pack(const Panel& panel) : panel(panel) {}

  NASC_INLINE void row(Index row, float*) {
    const float* from = panel.read(panel.all.x, row, spare);
    float* to = static_cast<float*>(panel.all.panel.data) + row * kWidth;
    prefetch_bytes(panel.in(panel.all.x, smaller(row + kAhead, last)), kWidth * sizeof(float));
    NASC_UNROLL
    for (int c = 0; c < kWidth; c += W) store(to + c, load(from + c));
  }

  const Panel panel;
  const Index last = panel.all.panel.size / kWidth - 1;
  float spare[kWidth] = {};
};

class Sum {
 public:
  explicit Sum(const Panel& panel)
      : panel_(panel),
        a_(panel.all),
        entries_(a_.csr.rowptr[a_.csr.rows]),
        addend_rows_(a_.addend.size / a_.width),
        bias_(a_.bias.data ? panel.read(a_.bias, 0, spare_bias_) : nullptr) {}

  static Index state_size(const Panel&) { return kWidth; }

  NASC_INLINE float* place(Index row, float* state) const {
    prefetch_bytes(panel_.in(a_.out, row), kWidth * sizeof(float));
    if (row < addend_rows_) prefetch_bytes(panel_.in(a_.addend, row), kWidth * sizeof(float));
    return state;
  }

  NASC_INLINE void gather(Index, Index begin, Index end, float* sum) const {
    const float* table = static_cast<const float*>(a_.panel.data);
    const Index step = a_.values.data ? 1 : 0, ahead = smaller<Index>(kAhead, entries_ - end);
    const float* value = step ? static_cast<const float*>(a_.values.data) + begin : &kOne;
    Vec<float> total[kVectors] = {};
    for (const std::int32_t *col = a_.csr.col + begin, *last = a_.csr.col + end; col < last;) {
      Vec<float> run[kVectors] = {};
      for (const std::int32_t* stop = col + smaller<Index>(kRun, last - col); col < stop; ++col) {
        const float *row = table + Index(*col) * kWidth, *next = table + Index(col[ahead]) * kWidth;
        __builtin_prefetch(next), __builtin_prefetch(next + 16);
        NASC_UNROLL
        for (int i = 0; i < kVectors; ++i) run[i] = fma(splat(*value), load(row + i * W), run[i]);
        value += step;
      }
      NASC_UNROLL
      for (int i = 0; i < kVectors; ++i) total[i] += run[i];
    }
    NASC_UNROLL
    for (int i = 0; i < kVectors; ++i) store(sum + i * W, total[i]);
  }

  void merge(float* sum, const float* other) const { add_to(sum, other, kWidth); }

  NASC_INLINE void finish(Index row, float* h, float*) {
    const float* addend = row < addend_rows_ ? panel_.read(a_.addend, row, spare_) : nullptr;
    float* out = panel_.count == kWidth ? panel_.in(a_.out, row) : h;
    NASC_UNROLL
    for (int c = 0; c < kWidth; c += W) {
      Vec<float> value = load(h + c) * float(a_.scale);
      if (bias_) value += load(bias_ + c);
      store(out + c, addend ? fma(splat(float(a_.addend_scale)), load(addend + c), value) : value);
    }
    if (out == h) __builtin_memcpy(panel_.in(a_.out, row), h, panel_.count * sizeof(float));
  }

 private:
  static constexpr float kOne = 1;

  const Panel panel_;
  const PropagateArgs a_;
  const Index entries_, addend_rows_;
  float spare_[kWidth] = {}, spare_bias_[kWidth] = {};
  const float* const bias_;
};

inline void propagate(const PropagateArgs& a, int threads) {
  const Layout<float> layout(kWidth);
  for (Index start = 0; start < a.width; start += kWidth) {
    const Panel panel{a, start, smaller<Index>(kWidth, a.width - start)};
    sweep_dense<float, Pack>(panel, a.panel.size / kWidth, layout, threads);
    sweep_sparse<float, Sum>(panel, a.csr, layout, threads);
  }
}

}  // namespace nasc::NASC_ISA::panels
