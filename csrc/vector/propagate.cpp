// Propagation with its plain epilogue or NASC's mix, and the gradient of its values.
#include "gather.h"
#include "narrow.h"
#include "panels.h"

namespace nasc::NASC_ISA {
namespace {

// out = scale h + bias + addend_scale addend
template <class T, class Stored>
class Propagate : public Gather<T, Stored> {
 public:
  explicit Propagate(const PropagateArgs& a)
      : Gather<T, Stored>(a),
        bias_(a.bias, this->layout_),
        addend_(a.addend, this->layout_),
        out_(a.out, this->layout_),
        addend_rows_(addend_.count()),
        scale_(a.scale),
        addend_scale_(a.addend_scale),
        is_plain_(a.scale == 1 && !bias_.data && !addend_) {}

  // The addend may be the result's own memory.
  NASC_INLINE T* place(Index row, T* state) const {
    out_.prefetch_after(row), addend_.prefetch_after(row);
    return addend_ ? state : out_.draft(row);
  }

  NASC_INLINE void finish(Index row, const T* h, T*) const {
    if (is_plain_) return out_.commit(row);
    const T *addend = row < addend_rows_ ? addend_.read(row) : nullptr, *bias = bias_.data;
    const Vec<T> scale = splat(scale_), addend_scale = splat(addend_scale_);
    T* out = out_.draft(row);
    for (Index c = 0; c < this->layout_.size; c += kLanes<T>) {
      Vec<T> value = load(h + c) * scale;
      if (bias) value += load(bias + c);
      store(out + c, addend ? fma(addend_scale, load(addend + c), value) : value);
    }
    out_.commit(row);
  }

 private:
  const Table<T> bias_;
  const Rows<T> addend_, out_;
  const Index addend_rows_;
  const T scale_, addend_scale_;
  const bool is_plain_;
};

// out[entry] = by_row[row] . by_col[col]
template <class T>
class EdgeDot {
 public:
  explicit EdgeDot(const EdgeDotArgs& a)
      : layout_(a.width),
        by_row_(a.by_row, layout_),
        by_col_(a.by_col, layout_),
        col_(a.csr.col),
        last_(a.csr.rowptr[a.csr.rows] - 1),
        out_(static_cast<T*>(a.out.data)) {}

  static Index state_size(const EdgeDotArgs&) { return 0; }

  void gather(Index row, Index begin, Index end, T*) const {
    const T* own = by_row_.read(row);
    for (Index e = begin; e < end; ++e) {
      by_col_.prefetch(col_[smaller(e + 8, last_)]);
      const T* other = by_col_.read(col_[e]);
      Vec<T> sum{};
      for (Index c = 0; c < layout_.size; c += kLanes<T>) {
        sum = fma(load(own + c), load(other + c), sum);
      }
      out_[e] = lane_sum(sum)[0];
    }
  }

  static T* place(Index, T* state) { return state; }
  void merge(T*, const T*) const {}
  void finish(Index, const T*, T*) const {}

 private:
  const Layout<T> layout_;
  const Rows<T> by_row_, by_col_;
  const std::int32_t* const col_;
  const Index last_;
  T* const out_;
};

template <template <class, class> class Kernel, class T, class Stored, class Args>
void run(const Args& a, const Stored*, int threads) {
  sweep_sparse<T, Kernel<T, Stored>>(a, a.csr, Layout<T>(a.width), threads);
}

template <template <class, class> class Kernel, class Args>
void dispatch(const Args& a, int threads) {
  with_wide(a.x, [&](auto zero) {
    using T = decltype(zero);
    with_stored<T>(a.x, [&](const auto* x) { run<Kernel, T>(a, x, threads); });
  });
}

}  // namespace

void propagate(const PropagateArgs& a, int threads) {
  if (narrow::propagate(a, threads)) return;
  a.panel.data ? panels::propagate(a, threads) : dispatch<Propagate>(a, threads);
}

void propagate_mix(const PropagateMixArgs& a, int threads) { dispatch<PropagateMix>(a, threads); }

void scatter(const ScatterArgs& a, int) {
  constexpr int W = kLanes<float>;
  const float *values = static_cast<const float*>(a.values.data),
              *x = static_cast<float*>(a.x.data);
  float* out = static_cast<float*>(a.out.data);
  for (Index i = 0; i < a.out.size; ++i) out[i] = 0;
  for (Index row = 0; row < a.csr.rows; ++row, x += a.width) {
    for (Index e = a.csr.rowptr[row]; e < a.csr.rowptr[row + 1]; ++e) {
      const float weight = float(a.scale) * (values ? values[e] : 1);
      float* to = out + a.csr.col[e] * a.width;
      Index c = 0;
      for (; c + W <= a.width; c += W) store(to + c, fma(splat(weight), load(x + c), load(to + c)));
      for (; c < a.width; ++c) to[c] += weight * x[c];
    }
  }
}

void edge_dot(const EdgeDotArgs& a, int threads) {
  with_wide(a.by_row, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, EdgeDot<T>>(a, a.csr, Layout<T>(a.width), threads);
  });
}

}  // namespace nasc::NASC_ISA
