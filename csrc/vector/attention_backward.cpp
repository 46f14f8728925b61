// Backward of attention: a pass by target, then one by source, each recomputing the weights.
// For the edge j -> i with softmax weight p, dropout scale m, LeakyReLU slope s and gradient g:
//   dp = m (g[i] . x_src[j] + grad_weight)      D[i] = sum_j p dp      ds = p (dp - D[i])
//   V[i] = sum_j ds s        d key_dst = att V
//   U[j] = sum_i ds s        d x_src = att U + sum_i m p g[i]
//   d att = sum_i key_dst[i] V[i] + sum_j x_src[j] U[j] + the edges' term
// GAT's keys are scalars, and its att is 1. Since s is 1 or the slope, only the sums over positive
// arguments need a channel axis.
//
// A row's ds add up to zero, and an offset in the features multiplies whatever rounding leaves of
// that sum. So dp and D are both taken relative to a pivot, which is an estimate of D. It moves
// whenever the weight that has been summed has grown about fourfold.
#include "tile.h"

namespace nasc::NASC_ISA {
namespace {

constexpr Index kRecord =
    4;  // The maximum, the inverse of the sum, the pivot, and D less the pivot.

// For the edges first to last - 1 of a tile. Four at a time keeps their factors in registers.
template <int N, int kFirst = 0, class Use>
NASC_INLINE void in_fours(Use use) {
  use(Count<kFirst>{}, Count<(N < kFirst + 4 ? N : kFirst + 4)>{});
  if constexpr (N > kFirst + 4) in_fours<N, kFirst + 4>(use);
}

// The state is four vectors a head: partial sums of p dp and of p, the p that would move the pivot,
// and the pivot. Then come the sums of p dp and of p where s is 1. A row's ds add up to zero, so
// V = (1 - slope) (the first sum - D times the second).
template <class T, Score kScore>
class ByTarget : public Tile<T, kScore> {
  using Base = Tile<T, kScore>;
  using Base::W, Base::kV2, Base::in_, Base::layout_, Base::keys_;

 public:
  explicit ByTarget(const AttentionBackwardArgs& a)
      : Base(a.in, a.by_target, a.in.key_dst, kV2 ? a.in.x_src : a.in.key_src),
        a_(a),
        span_(span(a)),
        grad_(a.grad_out, this->stored_),
        grad_key_(kV2 ? a.grad_key_dst : Array{}, layout_),
        lanes_(3 * in_.heads * W) {}

  static Index state_size(const AttentionBackwardArgs& a) {
    return a.in.heads * kOfHead + 2 * span(a);
  }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) {
    clear(state, in_.heads * kOfHead + 2 * span_);
    const T* grad = grad_.read(row);
    this->for_each_tile(row, begin, end, [&](auto n) {
      add_tile<decltype(n)::value>(grad, state, (this->first_ - begin) / W);
    });
  }

  void merge(T* state, T* other) const {
    for (Index h = 0, at = 0; h < in_.heads; ++h, at += kOfHead) {
      const Vec<T> total = lane_sum(load(state + at + kTotal) + load(other + at + kTotal));
      const Vec<T> mean = lane_sum(moment(state + at) + moment(other + at)) / total;
      const Vec<T> pivot = where(total != 0, mean);
      move_pivot(state, h, pivot), move_pivot(other, h, pivot);
      add_to(state + at, other + at, 2 * W);
    }
    add_to(state + in_.heads * kOfHead, other + in_.heads * kOfHead, 2 * span_);
  }

  NASC_INLINE void finish(Index row, const T* state, T* sums) const {
    const T *of_pdp = state + in_.heads * kOfHead, *of_p = of_pdp + span_, *att = this->att_.data;
    const T* key = kV2 ? this->own_.read(row) : nullptr;
    const T rise = 1 - in_.slope;
    T* out = kV2 ? grad_key_.draft(row) : nullptr;
    for (Index h = 0; h < in_.heads; ++h) {
      const Vec<T> d = lane_sum(load(state + h * kOfHead));
      const Index at = row * in_.heads + h;
      T* record = static_cast<T*>(a_.records.data) + at * kRecord;
      record[0] = stats(row, h)[0], record[1] = 1 / stats(row, h)[1];
      record[2] = state[h * kOfHead + kPivot], record[3] = d[0];
      if constexpr (kV2) {
        for (Index c = h * layout_.head, end = c + layout_.head; c < end; c += W) {
          const Vec<T> v = rise * (load(of_pdp + c) - d * load(of_p + c));
          store(sums + c, fma(v, where(v != 0, load(key + c)), load(sums + c)));
          store(out + c, v * load(att + c));
        }
      } else {
        const Vec<T> v = lane_sum(load(of_pdp + h * W)) - d * lane_sum(load(of_p + h * W));
        static_cast<T*>(a_.grad_key_dst.data)[at] = rise * v[0];
      }
    }
    if (kV2) grad_key_.commit(row);
  }

 private:
  static constexpr Index kTotal = W, kBar = 2 * W, kPivot = 3 * W, kOfHead = 4 * W;

  static Index span(const AttentionBackwardArgs& a) {
    return a.in.heads * (kV2 ? padded<T>(a.in.channels) : W);
  }

  NASC_INLINE const T* stats(Index row, Index h) const {
    return static_cast<const T*>(a_.stats.data) + (row * in_.heads + h) * 2;
  }

  // A head's partial sums of p dp, without the pivot.
  static NASC_INLINE Vec<T> moment(const T* own) {
    return fma(load(own + kPivot), load(own + kTotal), load(own));
  }

  // Restates a head's sums against another pivot.
  NASC_INLINE void move_pivot(T* state, Index h, Vec<T> pivot) const {
    const Index head = kV2 ? layout_.head : W;
    T *own = state + h * kOfHead, *of_pdp = state + in_.heads * kOfHead + h * head;
    const Vec<T> step = load(own + kPivot) - pivot;
    store(own, fma(step, load(own + kTotal), load(own)));
    store(own + kPivot, pivot);
    for (Index c = 0; c < head; c += W) {
      store(of_pdp + c, fma(step, load(of_pdp + span_ + c), load(of_pdp + c)));
    }
  }

  template <int N>
  void add_tile(const T* grad, T* state, Index tile) {
    const Index heads = in_.heads, head = layout_.head;
    const T* grad_weights = static_cast<const T*>(a_.grad_weights.data);
    T *p_lanes = lanes_.get(), *pdp_lanes = p_lanes + heads * W, *signs = pdp_lanes + heads * W;
    T *of_pdp = state + heads * kOfHead, *of_p = of_pdp + span_;
    this->template fetch_keys<N>();
    for (Index h = 0; h < heads; ++h) {
      store(p_lanes + h * W, this->template scores<N>(h));
      store(pdp_lanes + h * W, keys_.template dots<N, kV2 ? 0 : N>(grad, h * head, (h + 1) * head));
      if (!kV2) store(signs + h * W, Vec<T>(this->positive_));
    }
    for (Index h = 0, at = 0; h < heads; ++h, at += W) {
      const T* stat = stats(this->row_, h);
      const Vec<T> p = exp_of_negative(load(p_lanes + at) - stat[0]) * (1 / stat[1]);
      store(p_lanes + at, where(this->valid_, p));
    }
    for (Index h = 0, at = 0; (grad_weights || in_.dropout.on) && h < heads; ++h, at += W) {
      const Vec<T> dp = load(pdp_lanes + at);
      store(pdp_lanes + at,
            this->dropped(h, grad_weights ? dp + this->by_id(grad_weights, h) : dp));
    }
    for (Index h = 0, at = 0; tile == 0 && h < heads; ++h, at += W) {
      const Vec<T> p = load(p_lanes + at), all = lane_sum(p);
      const Vec<T> sum = lane_sum(where(this->valid_, p * load(pdp_lanes + at)));
      store(state + h * kOfHead + kPivot, where(all != 0, sum / all));
      store(state + h * kOfHead + kBar, T(4) * all);
    }
    for (Index h = 0, at = 0; h < heads; ++h, at += W) {
      T* own = state + h * kOfHead;
      const Vec<T> p = load(p_lanes + at), dp = load(pdp_lanes + at),
                   total = load(own + kTotal) + p;
      // Unlike a test of the summed weights, a fixed plan is predicted. A heavy edge adds a move.
      if (tile && (tile == 4 || tile == 16 || to_bits<T>(p > load(own + kBar)))) {
        const Vec<T> all = lane_sum(total),
                     sum = lane_sum(moment(own) + where(this->valid_, p * dp));
        move_pivot(state, h, where(all != 0, sum / all));
        store(own + kBar, T(4) * all);
      }
      const Vec<T> pdp = where(this->valid_, p * (dp - load(own + kPivot)));
      store(own, load(own) + pdp), store(own + kTotal, total);
      if constexpr (kV2) {
        store(pdp_lanes + at, pdp);
      } else {
        const Mask<T> positive = Mask<T>(load(signs + at));
        store(of_pdp + at, load(of_pdp + at) + where(positive, pdp));
        store(of_p + at, load(of_p + at) + where(positive, p));
      }
    }
    const T* minus_own = this->minus_own_.get();
    for (Index h = 0; kV2 && h < heads; ++h) {
      in_fours<N>([&](auto first, auto last) NASC_LAMBDA {
        constexpr int from = decltype(first)::value, count = decltype(last)::value - from;
        Vec<T> p[count], pdp[count];
        NASC_UNROLL
        for (int i = 0; i < count; ++i) {
          p[i] = splat(p_lanes[h * W + from + i]), pdp[i] = splat(pdp_lanes[h * W + from + i]);
        }
        for (Index c = h * head; c < (h + 1) * head; c += W) {
          keys_.template request<(N + from) / 2, (N + from + count) / 2>(c);
          const Vec<T> own = load(minus_own + c);
          Vec<T> sum_pdp = load(of_pdp + c), sum_p = load(of_p + c);
          NASC_UNROLL
          for (int i = 0; i < count; ++i) {
            const Mask<T> positive = this->is_positive(own, from + i, c);
            sum_pdp = add_where(positive, pdp[i], sum_pdp),
            sum_p = add_where(positive, p[i], sum_p);
          }
          store(of_pdp + c, sum_pdp), store(of_p + c, sum_p);
        }
      });
    }
  }

  const AttentionBackwardArgs a_;
  const Index span_;
  const Rows<T> grad_, grad_key_;
  const Scratch<T> lanes_;
};

// The state is a vector a head of partial sums of ds (of ds s for GAT), the sum of m p g, and for
// GATv2 the sum of ds where s is 1, then the edge features' rows of `sums`.
template <class T, Score kScore>
class BySource : public Tile<T, kScore> {
  using Base = Tile<T, kScore>;
  using Base::W, Base::kV2, Base::kEdgeRows, Base::in_, Base::layout_, Base::keys_, Base::proj_;

 public:
  explicit BySource(const AttentionBackwardArgs& a)
      : Base(a.in, a.by_source, kV2 ? a.in.x_src : a.in.key_src, a.in.key_dst),
        a_(a),
        state_size_(state_size(a)),
        x_(kV2 ? Array{} : a.in.x_src, this->stored_),
        grad_x_(a.grad_x, layout_),
        grad_edge_(kEdgeRows && !proj_.data ? a.grad_edge : Array{}, layout_),
        grads_(a.grad_out, this->stored_),
        lanes_(3 * in_.heads * W),
        to_edge_(kEdgeRows ? layout_.size : 0) {}

  static Index state_size(const AttentionBackwardArgs& a) {
    const Index sums = a.sums.size / (a.in.heads * a.in.channels);
    return a.in.heads * (W + (1 + sums) * padded<T>(a.in.channels));
  }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) {
    clear(state, state_size_);
    const T* x = kV2 ? nullptr : x_.read(row);
    this->for_each_tile(row, begin, end, [&](auto n) {
      add_tile<decltype(n)::value>(kV2 ? this->own_row_ : x, state);
    });
  }

  void merge(T* state, const T* other) const { add_to(state, other, state_size_); }

  NASC_INLINE void finish(Index row, const T* state, T* sums) const {
    const Index size = layout_.size;
    const T *of_grad = state + in_.heads * W, *of_ds = of_grad + size, *att = this->att_.data;
    const T* x = kV2 ? this->own_.read(row) : nullptr;
    const T slope = in_.slope, rise = 1 - in_.slope;
    T* out = grad_x_.draft(row);
    for (Index h = 0; h < in_.heads; ++h) {
      const Vec<T> all = lane_sum(load(state + h * W));
      if (!kV2) static_cast<T*>(a_.grad_key_src.data)[row * in_.heads + h] = all[0];
      for (Index c = h * layout_.head, end = c + layout_.head; c < end; c += W) {
        Vec<T> value = load(of_grad + c);
        if constexpr (kV2) {
          const Vec<T> u = fma(splat(rise), load(of_ds + c), slope * all);
          store(sums + c, fma(u, where(u != 0, load(x + c)), load(sums + c)));
          value = fma(u, load(att + c), value);
        }
        store(out + c, value);
      }
    }
    grad_x_.commit(row);
    if (kEdgeRows) add_to(sums + size, of_ds + size, state + state_size_ - of_ds - size);
  }

 private:
  template <int N>
  void add_tile(const T* x, T* state) {
    const Index heads = in_.heads, head = layout_.head, stride = heads * kRecord;
    const T* records = static_cast<const T*>(a_.records.data);
    const T* grad_weights = static_cast<const T*>(a_.grad_weights.data);
    T *mp_lanes = lanes_.get(), *ds_lanes = mp_lanes + heads * W, *signs = ds_lanes + heads * W;
    T *of_grad = state + heads * W, *of_ds = of_grad + layout_.size;
    if (kV2) this->template fetch_keys<N>();
    grads_.template fetch<N>(this->col_, this->count_, this->upcoming_);
    const T* record[W];
    NASC_UNROLL
    for (int i = 0; i < W; ++i) record[i] = records + this->col_[i < N ? i : 0] * stride;
    for (Index h = 0; h < heads; ++h) {
      store(mp_lanes + h * W, this->template scores<N>(h));
      store(ds_lanes + h * W, grads_.template dots<N, N / 2>(x, h * head, (h + 1) * head));
      if (!kV2) store(signs + h * W, Vec<T>(this->positive_));
    }
    for (Index h = 0, at = 0; h < heads; ++h, at += W) {
      Vec<T> top, inverse, pivot, d, dp = load(ds_lanes + at);
      for (int i = 0; h * kRecord * sizeof(T) % 64 == 0 && i < N; ++i) {
        __builtin_prefetch(records + this->upcoming_[i] * stride + h * kRecord);
      }
      load_fours(record, h * kRecord, top, inverse, pivot, d);
      const Vec<T> p = where(this->valid_, exp_of_negative(load(mp_lanes + at) - top) * inverse);
      if (grad_weights) dp += this->by_id(grad_weights, h);
      Vec<T> ds = where(this->valid_, p * (this->dropped(h, dp) - pivot - d));
      if constexpr (!kV2) {
        ds = by_sign(load(signs + at), ds, ds * T(in_.slope));
        if (a_.grad_edge.data) this->put_by_id(static_cast<T*>(a_.grad_edge.data), h, ds);
      }
      store(state + at, load(state + at) + ds);
      store(mp_lanes + at, this->dropped(h, p));
      store(ds_lanes + at, ds);
    }
    const T* minus_own = this->minus_own_.get();
    for (Index h = 0; h < heads; ++h) {
      grads_.template add_weighted<N, N / 2>(of_grad, mp_lanes + h * W, h * head, (h + 1) * head);
      if constexpr (kV2) {
        Vec<T> ds[N];
        NASC_UNROLL
        for (int i = 0; i < N; ++i) ds[i] = splat(ds_lanes[h * W + i]);
        for (Index c = h * head; c < (h + 1) * head; c += W) {
          keys_.template request<N / 2, N>(c);
          const Vec<T> own = load(minus_own + c);
          Vec<T> sum = load(of_ds + c);
          NASC_UNROLL
          for (int i = 0; i < N; ++i) sum = add_where(this->is_positive(own, i, c), ds[i], sum);
          store(of_ds + c, sum);
        }
      }
    }
    for (int i = 0; kEdgeRows && i < this->count_; ++i) add_edge(i, ds_lanes, of_ds + layout_.size);
  }

  // Edge i's gradient is att ds s, passed back through the projection if there is one.
  void add_edge(int i, const T* ds_lanes, T* sums) const {
    const Index size = layout_.size, id = this->id_of(i);
    const T* att = this->att_.data;
    T* row = proj_.data ? to_edge_.get() : grad_edge_.draft(id);
    for (Index h = 0; h < in_.heads; ++h) {
      const Vec<T> ds = splat(ds_lanes[h * W + i]), flat = ds * T(in_.slope);
      for (Index c = h * layout_.head, end = c + layout_.head; c < end; c += W) {
        const Vec<T> dss = this->is_positive(load(this->minus_own_.get() + c), i, c) ? ds : flat;
        store(row + c, proj_.data ? dss : dss * load(att + c));
        if (!proj_.data) store(sums + c, fma(dss, load(this->edge_[i] + c), load(sums + c)));
      }
    }
    if (!proj_.data) return grad_edge_.commit(id);
    for (Index k = 0, at = id * proj_.count; k < proj_.count; ++k, ++at, sums += size) {
      const Vec<T> attr = splat(this->edge_attr_[at]);
      Vec<T> dot{};
      for (Index c = 0; c < size; c += W) {
        store(sums + c, fma(attr, load(row + c), load(sums + c)));
        dot = fma(load(row + c) * load(att + c), load(proj_.data + k * size + c), dot);
      }
      static_cast<T*>(a_.grad_edge.data)[at] = lane_sum(dot)[0];
    }
  }

  const AttentionBackwardArgs a_;
  const Index state_size_;
  const Rows<T> x_, grad_x_, grad_edge_;
  Neighbours<T> grads_;
  const Scratch<T> lanes_, to_edge_;
};

}  // namespace

void attention_backward(const AttentionBackwardArgs& a, int threads) {
  Array of_att = a.sums;
  of_att.size = smaller(of_att.size, a.in.heads * a.in.channels);
  sweep_attention<ByTarget>(a, a.by_target, threads, of_att);
  sweep_attention<BySource>(a, a.by_source, threads, a.sums);
}

}  // namespace nasc::NASC_ISA
