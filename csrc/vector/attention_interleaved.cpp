// GATv2 in fp32 on the rows of interleaved.h, for 4 or 8 heads and no edge features. The sums are
// those of attention.cpp and attention_backward.cpp, which explain them.
#include "interleaved.h"

namespace nasc::NASC_ISA {
namespace {

using namespace interleaved;

struct Copy {
  struct Args {
    const Attention& in;
    float* to;
  };

  explicit Copy(const Args& a) : a(a) {}

  void row(Index row, float*) const {
    const Index at = row * a.in.heads * a.in.channels;
    transpose(floats(a.in.x_src) + at, a.in.heads, a.in.channels, a.to + at);
  }

  const Args a;
};

void copy_sources(const Attention& in, const Array& to, int threads) {
  const Layout<float> layout(in.heads * in.channels);
  sweep_dense<float, Copy>(Copy::Args{in, floats(to)}, in.x_src.size / layout.size, layout,
                           threads);
}

// The state is the weighted sum, then a vector of maxima and one of sums of exponentials.
template <int H>
class Forward : public Tile<H> {
  using Base = Tile<H>;
  using Base::size_, Base::at_, Base::count_, Base::own_, Base::draft_;

 public:
  explicit Forward(const AttentionArgs& a)
      : Base(a.in, a.csr, a.interleaved, H * a.in.channels),
        a_(a),
        addend_(a.addend, Layout<float>(size_)),
        out_(a.out, Layout<float>(size_)) {}

  static Index state_size(const AttentionArgs& a) { return H * a.in.channels + 2 * W; }

  NASC_INLINE void gather(Index row, Index begin, Index end, float* state) {
    clear(state, size_ + 2 * W);
    store(state + size_, splat(-__FLT_MAX__));
    this->request_after(a_.in.key_dst, row, size_), out_.prefetch(row);
    this->interleave(floats(a_.in.key_dst) + row * size_, own_);
    this->for_each_tile(own_, begin, end, [&](auto n) { add_tile<decltype(n)::value>(state); });
  }

  void merge(float* state, const float* other) const {
    const V own_top = load(state + size_), other_top = load(other + size_);
    const V top = larger(own_top, other_top);
    const V of_own = exp_of_negative(own_top - top), of_other = exp_of_negative(other_top - top);
    for (Index c = 0; c < size_ + 2 * W; c += W) {
      store(state + c, fma(load(state + c), of_own, load(other + c) * of_other));
    }
    store(state + size_, top);
  }

  NASC_INLINE void finish(Index row, float* state, float*) {
    const V top = load(state + size_), sum = load(state + size_ + W);
    const V scale = where(sum != 0, 1 / sum);
    float* stats = floats(a_.stats) + row * H * 2;
    Base::put(stats, top, 2), Base::put(stats + 1, sum, 2);
    for (Index c = 0; c < size_; c += W) store(state + c, load(state + c) * scale);
    this->restore(state, draft_);
    if (addend_) add_to(draft_, addend_.read(row), size_);
    if (a_.bias.data) add_to(draft_, floats(a_.bias), size_);
    __builtin_memcpy(out_.draft(row), draft_, size_ * sizeof(float));
    out_.commit(row);
    if (!a_.weights.data) return;
    this->for_each_tile(own_, a_.csr.rowptr[row], a_.csr.rowptr[row + 1], [&](auto) {
      for (int i = 0; i < count_; ++i) {
        float* weights = this->by_id(a_.weights, this->first_ + i);
        Base::put(weights, this->dropped(i, exp_of_negative(Base::spread(weights) - top) / sum));
      }
    });
  }

 private:
  template <int N>
  void add_tile(float* state) {
    V p[N];
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float* const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]};
      V sum[4] = {};
      this->template along_row<N, 0, k>([&](Index c) NASC_LAMBDA {
        NASC_UNROLL
        for (int i = 0; i < 4; ++i) sum[i] = this->add_score(sum[i], load(at[i] + c), c);
      });
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) p[k + i] = head_sums<H>(sum[i]);
    });
    for (int i = 0; a_.weights.data && i < count_; ++i) {
      Base::put(this->by_id(a_.weights, this->first_ + i), p[i]);
    }
    for (int i = count_; i < N; ++i) p[i] = splat(-__builtin_inff());
    const V before = load(state + size_);
    V top = before, total{};
    NASC_UNROLL
    for (int i = 0; i < N; ++i) top = larger(top, p[i]);
    const V shrink = exp_of_negative(before - top);
    NASC_UNROLL
    for (int i = 0; i < N; ++i) p[i] -= top;
    in_fours<N>([&](auto from) NASC_LAMBDA { four_exps<H>(p + decltype(from)::value); });
    NASC_UNROLL
    for (int i = 0; i < N; ++i) total += p[i];
    store(state + size_, top);
    store(state + size_ + W, fma(load(state + size_ + W), shrink, total));
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float* const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]};
      V weight[4];
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) weight[i] = this->dropped(k + i, p[k + i]);
      this->template along_row<N, 1, k>([&](Index c) NASC_LAMBDA {
        V sum = weight[0] * load(at[0] + c);  // Summed on its own, for accuracy.
        NASC_UNROLL
        for (int i = 1; i < 4; ++i) sum = fma(weight[i], load(at[i] + c), sum);
        store(state + c, k ? load(state + c) + sum : fma(load(state + c), shrink, sum));
      });
    });
  }

  const AttentionArgs a_;
  const Rows<float> addend_, out_;
};

// A target's row of `records` is its key, its gradient, and then for each head the largest score,
// the inverse of the sum of exponentials, the pivot, and D less the pivot.
Index record_size(const Attention& in) { return in.heads * (2 * in.channels + 4); }

// It reads the interleaved sources from `grad_x`, and writes `records`. The state is the sums of
// p dp and of p where s is 1, then a vector each of those sums over all edges, of the sum of p that
// would move the pivot, and of the pivot.
template <int H>
class ByTarget : public Tile<H> {
  using Base = Tile<H>;
  using Base::size_, Base::at_, Base::count_, Base::own_, Base::draft_, Base::minus_own_;

 public:
  explicit ByTarget(const AttentionBackwardArgs& a)
      : Base(a.in, a.by_target, a.grad_x, H * a.in.channels), a_(a) {}

  static Index state_size(const AttentionBackwardArgs& a) { return 2 * H * a.in.channels + 4 * W; }

  NASC_INLINE void gather(Index row, Index begin, Index end, float* state) {
    clear(state, 2 * size_ + 4 * W);
    read(row);
    this->request_after(a_.in.key_dst, row, size_), this->request_after(a_.grad_out, row, size_);
    this->request_after(a_.records, row, record_size(a_.in));
    this->request_after(a_.grad_key_dst, row, size_);
    this->for_each_tile(own_, begin, end, [&](auto n) { add_tile<decltype(n)::value>(state); });
  }

  void merge(float* state, float* other) const {
    const float *own = state + 2 * size_, *others = other + 2 * size_;
    const V total = load(own + kTotal) + load(others + kTotal);
    const V pivot = where(total != 0, (moment(own) + moment(others)) / total);
    move_pivot(state, pivot), move_pivot(other, pivot);
    add_to(state, other, 2 * size_ + 2 * W);
  }

  NASC_INLINE void finish(Index row, float* state, float* sums) {
    read(row);
    const V d = load(state + 2 * size_), rise = splat(float(1 - a_.in.slope));
    float* record = floats(a_.records) + row * record_size(a_.in);
    for (Index c = 0; c < size_; c += W) {
      const V v = rise * (load(state + c) - d * load(state + size_ + c));
      store(sums + c, fma(v, where(v != 0, load(own_ + c)), load(sums + c)));
      store(state + c, v * load(this->att_ + c));
      store(record + c, load(own_ + c)), store(record + size_ + c, load(draft_ + c));
    }
    this->restore(state, floats(a_.grad_key_dst) + row * size_);
    record += 2 * size_;
    Base::put(record, top_), Base::put(record + H, inverse_);
    Base::put(record + 2 * H, load(state + 2 * size_ + kPivot)), Base::put(record + 3 * H, d);
  }

 private:
  static constexpr Index kTotal = W, kBar = 2 * W, kPivot = 3 * W;

  static NASC_INLINE V moment(const float* own) {
    return fma(load(own + kPivot), load(own + kTotal), load(own));
  }

  NASC_INLINE void move_pivot(float* state, V pivot) const {
    float* own = state + 2 * size_;
    const V step = load(own + kPivot) - pivot;
    store(own, fma(step, load(own + kTotal), load(own))), store(own + kPivot, pivot);
    for (Index c = 0; c < size_; c += W) {
      store(state + c, fma(step, load(state + size_ + c), load(state + c)));
    }
  }

  // The row's key goes to `own_`, and its gradient to `draft_`.
  NASC_INLINE void read(Index row) {
    if (row == row_) return;
    const float* stats = floats(a_.stats) + (row_ = row) * H * 2;
    top_ = Base::spread(stats, 2), inverse_ = 1 / Base::spread(stats + 1, 2);
    this->interleave(floats(a_.in.key_dst) + row * size_, own_);
    this->interleave(floats(a_.grad_out) + row * size_, draft_);
  }

  template <int N>
  void add_tile(float* state) {
    V p[N], dp[N];
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float* const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]};
      V score[4] = {}, dot[4] = {};
      this->template along_row<N, 0, k>([&](Index c) NASC_LAMBDA {
        NASC_UNROLL
        for (int i = 0; i < 4; ++i) {
          score[i] = this->add_score(score[i], load(at[i] + c), c);
          dot[i] = fma(load(draft_ + c), load(at[i] + c), dot[i]);
        }
      });
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) {
        p[k + i] = head_sums<H>(score[i]) - top_;
        dp[k + i] = head_sums<H>(dot[i]);
      }
      four_exps<H>(p + k);
    });
    this->complete(a_.grad_weights, p, dp);
    float* const own = state + 2 * size_;
    V total{}, d{};
    NASC_UNROLL
    for (int i = 0; i < N; ++i) total += p[i] *= inverse_, dp[i] = this->dropped(i, dp[i]);
    total += load(own + kTotal);
    if (to_bits<float>(total > load(own + kBar))) {
      V sum = moment(own);
      NASC_UNROLL
      for (int i = 0; i < N; ++i) sum = fma(p[i], dp[i], sum);
      move_pivot(state, where(total != 0, sum / total));
      store(own + kBar, 4 * total);
    }
    const V pivot = load(own + kPivot);
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float *const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]}, *minus = minus_own_;
      float* const of_p = state + size_;
      V pdp[4];
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) d += pdp[i] = p[k + i] * (dp[k + i] - pivot);
      this->template along_row<N, 1, k>([&](Index c) NASC_LAMBDA {
        V sum_pdp = load(state + c), sum_p = load(of_p + c);
        NASC_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Mask<float> positive = load(minus + c) < load(at[i] + c);
          sum_pdp = add_where(positive, pdp[i], sum_pdp);
          sum_p = add_where(positive, p[k + i], sum_p);
        }
        store(state + c, sum_pdp), store(of_p + c, sum_p);
      });
    });
    store(own, load(own) + d), store(own + kTotal, total);
  }

  const AttentionBackwardArgs a_;
  Index row_ = -1;
  V top_{}, inverse_{};
};

// A source's interleaved row is in `grad_x` until its gradient replaces it.
template <int H>
class BySource : public Tile<H> {
  using Base = Tile<H>;
  using Base::size_, Base::at_, Base::count_, Base::minus_own_;

 public:
  explicit BySource(const AttentionBackwardArgs& a)
      : Base(a.in, a.by_source, a.records, record_size(a.in)), a_(a) {}

  static Index state_size(const AttentionBackwardArgs& a) { return 2 * H * a.in.channels + W; }

  NASC_INLINE void gather(Index row, Index begin, Index end, float* state) {
    clear(state, 2 * size_ + W);
    this->request_after(a_.grad_x, row, size_);
    const float* x = floats(a_.grad_x) + row * size_;
    this->for_each_tile(x, begin, end, [&](auto n) { add_tile<decltype(n)::value>(x, state); });
  }

  void merge(float* state, const float* other) const { add_to(state, other, 2 * size_ + W); }

  NASC_INLINE void finish(Index row, float* state, float* sums) const {
    float* x = floats(a_.grad_x) + row * size_;
    const V flat = float(a_.in.slope) * load(state + 2 * size_);
    for (Index c = 0; c < size_; c += W) {
      const V u = fma(splat(float(1 - a_.in.slope)), load(state + size_ + c), flat);
      store(sums + c, fma(u, where(u != 0, load(x + c)), load(sums + c)));
      store(state + c, fma(u, load(this->att_ + c), load(state + c)));
    }
    this->restore(state, x);
  }

 private:
  template <int N>
  void add_tile(const float* x, float* state) {
    const Index size = size_;
    V p[N], dp[N], all{};
    NASC_UNROLL
    for (int i = 0; i < kTile; ++i)
      prefetch_bytes(this->next_[i] + 2 * size, 4 * H * sizeof(float));
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float* const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]};
      V score[4] = {}, dot[4] = {};
      this->template along_row<N, 0, k, 2>([&](Index c) NASC_LAMBDA {
        NASC_UNROLL
        for (int i = 0; i < 4; ++i) {
          score[i] = this->add_score(score[i], load(at[i] + c), c);
          dot[i] = fma(load(x + c), load(at[i] + size + c), dot[i]);
        }
      });
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) {
        p[k + i] = head_sums<H>(score[i]) - Base::spread(at[i] + 2 * size);
        dp[k + i] = head_sums<H>(dot[i]);
      }
      four_exps<H>(p + k);
    });
    this->complete(a_.grad_weights, p, dp);
    in_fours<N>([&](auto from) NASC_LAMBDA {
      constexpr int k = decltype(from)::value;
      const float *const at[] = {at_[k], at_[k + 1], at_[k + 2], at_[k + 3]}, *minus = minus_own_;
      V mp[4], ds[4];
      NASC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* stats = at[i] + 2 * size;
        const V weight = p[k + i] * Base::spread(stats + H);
        const V pivot = Base::spread(stats + 2 * H), d = Base::spread(stats + 3 * H);
        mp[i] = this->dropped(k + i, weight);
        all += ds[i] = weight * (this->dropped(k + i, dp[k + i]) - pivot - d);
      }
      this->template along_row<N, 1, k, 2>([&](Index c) NASC_LAMBDA {
        V of_grad = load(state + c), of_ds = load(state + size + c);
        NASC_UNROLL
        for (int i = 0; i < 4; ++i) {
          of_grad = fma(mp[i], load(at[i] + size + c), of_grad);
          of_ds = add_where(load(minus + c) < load(at[i] + c), ds[i], of_ds);
        }
        store(state + c, of_grad), store(state + size + c, of_ds);
      });
    });
    store(state + 2 * size, load(state + 2 * size) + all);
  }

  const AttentionBackwardArgs a_;
};

template <template <int> class Kernel, class Args>
void sweep(const Args& a, const Csr& csr, int threads, Array total = {}) {
  const Layout<float> layout(a.in.heads * a.in.channels);
  if (a.in.heads == 4) return sweep_sparse<float, Kernel<4>>(a, csr, layout, threads, total);
  if constexpr (W >= 8) sweep_sparse<float, Kernel<8>>(a, csr, layout, threads, total);
}

}  // namespace

void attention_interleaved(const AttentionArgs& a, int threads) {
  copy_sources(a.in, a.interleaved, threads);
  sweep<Forward>(a, a.csr, threads);
}

void attention_interleaved_backward(const AttentionBackwardArgs& a, int threads) {
  copy_sources(a.in, a.grad_x, threads);
  sweep<ByTarget>(a, a.by_target, threads, a.sums);
  sweep<BySource>(a, a.by_source, threads, a.sums);
}

}  // namespace nasc::NASC_ISA
