// h = A x, with a row epilogue while the row is in the first-level cache. A thread owns whole
// rows, or pieces of a hub, and adds a few neighbours at a time across the whole width.
#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

constexpr int kGroup = 4;

template <class T, class Stored>
class Gather {
 public:
  template <class Args>
  explicit Gather(const Args& a)
      : layout_(a.width),
        col_(a.csr.col),
        last_(a.csr.rowptr[a.csr.rows] - 1),
        // About 8 KB in flight: enough to cover memory's latency, and well inside the cache.
        ahead_(larger<Index>(kGroup, smaller<Index>(32, 8192 / (a.width * sizeof(Stored))))),
        values_(static_cast<const T*>(a.values.data)),
        x_(static_cast<const Stored*>(a.x.data)),
        x_end_(x_ + a.x.size) {}

  template <class Args>
  static Index state_size(const Args& a) {
    return padded<T>(a.width);
  }

  NASC_INLINE void gather(Index, Index begin, Index end, T* sum) const {
    // The odd entries go first, since that group sets the sum instead of adding to it.
    const Index odd = (end - begin) % kGroup;
    if (begin == end) return clear(sum, layout_.size);
    if (odd == 1) add<1, true>(begin, sum);
    if (odd == 2) add<2, true>(begin, sum);
    if (odd == 3) add<3, true>(begin, sum);
    if (odd == 0) add<kGroup, true>(begin, sum);
    for (Index e = begin + (odd ? odd : kGroup); e < end; e += kGroup) add<kGroup, false>(e, sum);
  }

  void merge(T* sum, const T* other) const { add_to(sum, other, layout_.size); }

 protected:
  static constexpr int W = kLanes<T>;
  const Layout<T> layout_;

 private:
  template <int N, bool kFirst>
  NASC_INLINE void add(Index e, T* sum) const {
    constexpr Index line = 64 / sizeof(Stored);
    const Index width = layout_.channels;
    const Stored *row[N], *next[N];
    Vec<T> weight[N];
    NASC_UNROLL
    for (int i = 0; i < N; ++i) {
      row[i] = x_ + col_[e + i] * width;
      next[i] = x_ + col_[smaller(e + i + ahead_, last_)] * width;
      weight[i] = values_ ? splat(values_[e + i]) : splat(T(1));
    }
    auto step = [&](Index c, auto fetch) NASC_LAMBDA {
      Vec<T> group = weight[0] * fetch(row[0] + c);  // Summed on its own, for accuracy.
      NASC_UNROLL
      for (int i = 1; i < N; ++i) group = fma(weight[i], fetch(row[i] + c), group);
      store(sum + c, kFirst ? group : load(sum + c) + group);
    };
    auto whole = [](const Stored* from) { return load(from); };
    Index c = 0;
    for (; c + line <= width; c += line) {
      NASC_UNROLL
      for (int i = 0; i < N; ++i) __builtin_prefetch(next[i] + c);
      NASC_UNROLL
      for (Index k = 0; k < line; k += W) step(c + k, whole);
    }
    if (c == width) return;
    NASC_UNROLL
    for (int i = 0; i < N; ++i) {
      __builtin_prefetch(next[i] + c);
      __builtin_prefetch(next[i] + width - 1);
    }
    for (; c + W <= width; c += W) step(c, whole);
    if (c == width) return;
    step(c, [&](const Stored* from) { return load_part<T>(from, width - c, x_end_); });
  }

  const std::int32_t* const col_;
  const Index last_, ahead_;
  const T* const values_;
  const Stored *const x_, *const x_end_;
};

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
        addend_scale_(a.addend_scale) {}

  NASC_INLINE void finish(Index row, const T* h, T*) const {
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
};

// h, logit = [x, h] . gate, and skip = a x + b h with constants or a = sigmoid(logit), b = 1 - a
template <class T, class Stored>
class PropagateMix : public Gather<T, Stored> {
 public:
  explicit PropagateMix(const PropagateMixArgs& a)
      : Gather<T, Stored>(a),
        gate_(a.gate, this->layout_),
        x_(a.x_dst, this->layout_),
        h_(a.h, this->layout_),
        skip_(a.skip, this->layout_),
        logits_(static_cast<T*>(a.logits.data)),
        a_(a.a),
        b_(a.b) {}

  NASC_INLINE void finish(Index row, const T* h, T*) const {
    const Index size = this->layout_.size;
    const T *x = x_.read(row), *gate = gate_.data;
    T* out = h_.draft(row);
    Vec<T> of_x{}, of_h{}, a = splat(a_), b = splat(b_);
    for (Index c = 0; c < size; c += kLanes<T>) {
      store(out + c, load(h + c));
      if (!gate) continue;
      of_x = fma(load(x + c), load(gate + c), of_x);
      of_h = fma(load(h + c), load(gate + size + c), of_h);
    }
    h_.commit(row);
    const Vec<T> logit = lane_sum(of_x + of_h);
    if (gate) logits_[row] = logit[0];
    if (!skip_) return;
    if (gate) sigmoids(logit, a, b);
    out = skip_.draft(row);
    for (Index c = 0; c < size; c += kLanes<T>) {
      store(out + c, fma(a, load(x + c), b * load(h + c)));
    }
    skip_.commit(row);
  }

 private:
  const Table<T> gate_;
  const Rows<T> x_, h_, skip_;
  T* const logits_;
  const T a_, b_;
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

void propagate(const PropagateArgs& a, int threads) { dispatch<Propagate>(a, threads); }

void propagate_mix(const PropagateMixArgs& a, int threads) { dispatch<PropagateMix>(a, threads); }

void edge_dot(const EdgeDotArgs& a, int threads) {
  with_wide(a.by_row, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, EdgeDot<T>>(a, a.csr, Layout<T>(a.width), threads);
  });
}

}  // namespace nasc::NASC_ISA
