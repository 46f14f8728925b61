// h = A x, with a row epilogue while the row is in the first-level cache. A thread owns whole
// rows, or pieces of a hub. It sums a strip of the width in registers over a run of neighbours.
#pragma once

#include "sweep.h"

namespace nasc::NASC_ISA {

constexpr int kMaxStrip = 13;  // Vectors: as many as the registers hold.
constexpr Index kRun = 32;     // Entries that are summed on their own, for accuracy.

template <class T, class Stored>
class Gather {
 public:
  template <class Args>
  explicit Gather(const Args& a)
      : layout_(a.width),
        col_(a.csr.col),
        entries_(a.csr.rowptr[a.csr.rows]),
        value_step_(a.values.data ? 1 : 0),
        values_(a.values.data ? static_cast<const T*>(a.values.data) : &kOne),
        x_(static_cast<const Stored*>(a.x.data)),
        x_end_(x_ + a.x.size) {
    const Index vectors = layout_.size / W, strips = (vectors + kMaxStrip - 1) / kMaxStrip;
    Index strip = (vectors + strips - 1) / strips;
    while (vectors > 1 && (vectors - 1) % strip == 0) --strip;  // The last one needs two vectors.
    step_ = strip * W, last_strip_ = (vectors - 1) / strip * step_;
    ahead_ = smaller<Index>(32, 4096 / (step_ * sizeof(Stored)));  // It covers memory's latency.
    add_inner_ = adder(strip);
    add_last_ = a.width < W ? &add_narrow : adder(vectors - last_strip_ / W);
  }

  template <class Args>
  static Index state_size(const Args& a) {
    return padded<T>(a.width);
  }

  NASC_INLINE void gather(Index, Index begin, Index end, T* sum) const {
    Index from = begin;
    do {
      const Run run{from, smaller(from + kRun, end), from == begin};
      for (Index c = 0; c < last_strip_; c += step_) add_inner_(*this, run, c, step_, sum);
      add_last_(*this, run, last_strip_, layout_.channels - last_strip_, sum);
    } while ((from += kRun) < end);
  }

  void merge(T* sum, const T* other) const { add_to(sum, other, layout_.size); }

 protected:
  static constexpr int W = kLanes<T>;
  const Layout<T> layout_;

 private:
  static constexpr T kOne = 1;

  struct Run {
    Index begin, end;
    bool is_first;  // It sets the sum instead of adding to it.
  };
  using Adder = void (*)(const Gather&, const Run&, Index start, Index length, T* sum);

  template <int N = kMaxStrip>
  static Adder adder(Index vectors) {
    if constexpr (N > 1) {
      if (vectors < N) return adder<N - 1>(vectors);
    }
    return &add_strip<N>;
  }

  // The last vector ends where the strip does, so it may repeat lanes of the one before it.
  template <int N>
  static void add_strip(const Gather& g, const Run& run, Index start, Index length, T* sum) {
    constexpr int line = 64 / sizeof(Stored);
    const Index width = g.layout_.channels, tail = length - W;
    const auto at = [tail](int i) { return i < N - 1 ? i * W : tail; };
    const Stored *x = g.x_ + start, *x_tail = x + tail;
    const std::int32_t *col = g.col_ + run.begin, *const end = g.col_ + run.end;
    const Index ahead = g.ahead(run), value_step = g.value_step_;
    const T* value = g.values_ + run.begin * value_step;
    Vec<T> strip[N] = {};
    const auto add = [&](auto aligned) NASC_LAMBDA {
      for (; col < end; ++col, value += value_step) {
        const Index row = *col * width, next = col[ahead] * width;
        NASC_UNROLL
        for (int c = 0; c < N * W; c += line) __builtin_prefetch(x + next + c);
        if (!aligned) __builtin_prefetch(x_tail + next + W - 1);
        const Vec<T> weight = splat(*value);
        NASC_UNROLL
        for (int i = 0; i < N; ++i) {
          strip[i] = fma(weight, load(i < N - 1 ? x + row + i * W : x_tail + row), strip[i]);
        }
      }
    };
    width % line ? add(false) : add(true);
    sum += start;
    if (!run.is_first) {
      NASC_UNROLL
      for (int i = 0; i < N; ++i) strip[i] += load(sum + at(i));
    }
    NASC_UNROLL
    for (int i = 0; i < N; ++i) store(sum + at(i), strip[i]);
  }

  // For rows shorter than a vector.
  static void add_narrow(const Gather& g, const Run& run, Index, Index width, T* sum) {
    Vec<T> strip{};
    for (Index e = run.begin; e < run.end; ++e) {
      __builtin_prefetch(g.x_ + g.col_[e + g.ahead(run)] * width);
      strip = fma(splat(g.values_[e * g.value_step_]),
                  load_part<T>(g.x_ + g.col_[e] * width, width, g.x_end_), strip);
    }
    strip = where(first_lanes<T>(width), strip);
    store(sum, run.is_first ? strip : load(sum) + strip);
  }

  // The look-ahead shrinks at the pattern's end.
  NASC_INLINE Index ahead(const Run& run) const { return smaller(ahead_, entries_ - run.end); }

  const std::int32_t* const col_;
  const Index entries_, value_step_;
  const T* const values_;
  const Stored *const x_, *const x_end_;
  Index step_, last_strip_;  // In channels.
  Index ahead_;              // In entries.
  Adder add_inner_, add_last_;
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
        b_(a.b),
        has_h_(a.has_h) {}

  NASC_INLINE void gather(Index row, Index begin, Index end, T* sum) const {
    if (!has_h_) Gather<T, Stored>::gather(row, begin, end, sum);
  }

  NASC_INLINE T* place(Index row, T*) const {
    if (has_h_) return const_cast<T*>(h_.read(row));
    x_.prefetch_after(row), h_.prefetch_after(row);
    return h_.draft(row);
  }

  NASC_INLINE void finish(Index row, const T* h, T*) const {
    const Index size = this->layout_.size;
    const T *x = x_.read(row), *gate = gate_.data;
    Vec<T> of_x{}, of_h{}, a = splat(a_), b = splat(b_);
    for (Index c = 0; gate && c < size; c += kLanes<T>) {
      of_x = fma(load(x + c), load(gate + c), of_x);
      of_h = fma(load(h + c), load(gate + size + c), of_h);
    }
    h_.commit(row);
    const Vec<T> logit = lane_sum(of_x + of_h);
    if (gate) logits_[row] = logit[0];
    if (!skip_) return;
    if (gate) sigmoids(logit, a, b);
    T* out = skip_.draft(row);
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
  const bool has_h_;
};

}  // namespace nasc::NASC_ISA
