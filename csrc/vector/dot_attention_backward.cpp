// Backward of dot attention. For the edge j -> i with softmax weight p, and the gradient g:
//   dp = keep g[i] . value[j]        D[i] = sum_j p dp        ds = p (dp - D[i]), which is d bias
//   d query[i] = sum_j scale ds key[j]
//   d key[j] = sum_i scale ds query[i]        d value[j] = sum_i keep p g[i]
// The pass by target reads each neighbour's value and key once, and leaves the two factors of each
// edge for the pass by source. A hub's pieces need its D, so their dp are made beforehand.
//
// A row's ds add up to zero, and an offset in the keys multiplies whatever rounding leaves of that
// sum. So D is taken out in two steps: an estimate, and the mean of what that has left.
// Duplicate edges of which dropout keeps one have opposite ds. A fused multiply-add would leave the
// rounding of one product where PyG has 0, so the sums over ds use none.
#include "dot_attention_tiles.h"

namespace nasc::NASC_ISA {
namespace {

using Args = DotAttentionBackwardArgs;

// The lanes of a tile are dp for each head, and then p.
template <class T>
class Weights {
 public:
  static T* place(Index, T* state) { return state; }

 protected:
  static constexpr int W = kLanes<T>;

  explicit Weights(const Args& a)
      : heads_(a.in.heads),
        span_(heads_ * W),
        tiles_(a.by_target),
        values_(a.in.value, heads_),
        grad_out_(a.grad_out, values_.wide),
        grad_sums_(a.grad_sums, values_.narrow),
        keep_(a.in.keep, heads_),
        factors_(a.factors, 2 * heads_),
        centres_(static_cast<T*>(a.centres.data)),
        lanes_(tiles_.most() * 2 * span_),
        operand_(span_),
        rowptr_(a.by_target.rowptr),
        scores_(a.scores, heads_),
        stats_(static_cast<const T*>(a.stats.data)) {}

  NASC_INLINE bool is_hub(Index row) const { return rowptr_[row + 1] - rowptr_[row] > kHubEntries; }
  NASC_INLINE T* lanes(Index tile) const { return lanes_.get() + tile * 2 * span_; }

  NASC_INLINE void read_gradient(Index row) {
    grad_out_.prefetch_after(row), grad_sums_.prefetch_after(row);
    grad_ = grad_out_.read(row), narrow_grad_ = grad_sums_ ? grad_sums_.read(row) : nullptr;
  }

  // Fills the lanes of a run of entries. The spare ones get zeros.
  void weigh(Index row, Index begin, Index end) {
    const Index span = span_;
    const T* stats = stats_ + row * heads_ * 2;
    tiles_.for_each(begin, end, [&](const auto& tile, Index t) NASC_LAMBDA {
      const Mask<T> valid = first_lanes<T>(tile.count);
      T *dp = lanes(t), *p = dp + span;
      factors_.request(tile);
      scores_.template read<false>(tile, p);
      values_.dots(tile, grad_, narrow_grad_, dp);
      if (keep_) apply_keep(tile, dp), keep_.request(tile);
      for (Index h = 0, c = 0; c < span; ++h, c += W) {
        const Vec<T> weight = exp_of_negative(load(p + c) - stats[2 * h]) * (1 / stats[2 * h + 1]);
        store(p + c, where(valid, weight)), store(dp + c, where(valid, load(dp + c)));
      }
    });
  }

  template <int N>
  NASC_INLINE void apply_keep(const Entries<N>& tile, T* to) const {
    keep_.template read<true>(tile, operand_.get());
    for (Index c = 0; c < span_; c += W) store(to + c, load(to + c) * load(operand_.get() + c));
  }

  // A vector a head of the sum of p, one of the estimate of dp's mean, and one of what that leaves.
  NASC_INLINE void centre(Index entries, T* total) const {
    const Index span = span_;
    const T *const first = lanes(0), *const end = lanes((entries + W - 1) / W);
    T *const estimate = total + span, *const rest = estimate + span;
    for (Index c = 0; c < span; c += W) {
      Vec<T> weight{}, sum{};
      for (const T* dp = first + c; dp < end; dp += 2 * span) {
        weight += load(dp + span), sum = fma(load(dp + span), load(dp), sum);
      }
      weight = lane_sum(weight);
      store(total + c, weight), store(estimate + c, mean(lane_sum(sum), weight));
    }
    for (Index c = 0; c < span; c += W) {
      Vec<T> sum{};
      for (const T* dp = first + c; dp < end; dp += 2 * span) {
        sum = fma(load(dp + span), load(dp) - load(estimate + c), sum);
      }
      store(rest + c, mean(lane_sum(sum), load(total + c)));
    }
  }

  static NASC_INLINE Vec<T> mean(Vec<T> sum, Vec<T> weight) {
    return where(weight != 0, sum / weight);
  }

  const Index heads_, span_;
  const Tiles<T> tiles_;
  Side<T> values_;
  const Rows<T> grad_out_, grad_sums_;
  const EdgeColumns<T> keep_, factors_;
  T* const centres_;
  const T *grad_ = nullptr, *narrow_grad_ = nullptr;

 private:
  const Scratch<T> lanes_, operand_;
  const Index* const rowptr_;
  const EdgeColumns<T> scores_;
  const T* const stats_;
};

// Leaves the hubs' lanes in `factors`, and their D in `centres`. The state is that of `centre`.
template <class T>
class Hubs : public Weights<T> {
  using Base = Weights<T>;
  using Base::W, Base::span_, Base::mean;

 public:
  explicit Hubs(const Args& a) : Base(a) {}

  static Index state_size(const Args& a) { return 3 * a.in.heads * W; }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) {
    if (!this->is_hub(row)) return;
    this->read_gradient(row);
    this->weigh(row, begin, end);
    this->centre(end - begin, state);
    this->tiles_.for_each(begin, end, [&](const auto& tile, Index t) {
      this->factors_.template write<true>(tile, this->lanes(t));
    });
  }

  void merge(T* state, const T* other) const {
    for (Index c = 0; c < span_; c += W) {
      const Vec<T> first = load(state + c), second = load(other + c), total = first + second;
      const Vec<T> own = load(state + span_ + c), theirs = load(other + span_ + c);
      const Vec<T> estimate = mean(first * own + second * theirs, total);
      const Vec<T> rest = first * (own - estimate + load(state + 2 * span_ + c)) +
                          second * (theirs - estimate + load(other + 2 * span_ + c));
      store(state + c, total), store(state + span_ + c, estimate);
      store(state + 2 * span_ + c, mean(rest, total));
    }
  }

  NASC_INLINE void finish(Index row, const T* state, T*) const {
    if (!this->is_hub(row)) return;
    T* centre = this->centres_ + row * this->heads_ * 2;
    for (Index c = 0; c < span_; c += W, centre += 2) {
      centre[0] = state[span_ + c], centre[1] = state[2 * span_ + c];
    }
  }
};

// The gradient of an edge operand: for each edge, a target's own rows times the edge's factors.
template <class T>
class EdgeGradient {
 public:
  EdgeGradient(const Array& array, const Side<T>& side)
      : side_(side),
        layout_(side.narrow.size ? Layout<T>(side.narrow.channels) : side.wide),
        rows_(array, layout_),
        sums_(rows_ ? W * layout_.size : 0) {}

  explicit operator bool() const { return bool(rows_); }

  template <int N>
  void add(const Entries<N>& tile, const T* lanes, const T* own, const T* own_narrow) const {
    side_.narrow.size ? add_narrow<N>(lanes, own_narrow) : add_wide(tile.count, lanes, own);
  }

  // Writes what has been added, and leaves zeros.
  template <int N>
  void commit(const Entries<N>& tile) const {
    const Index size = layout_.size;
    for (int i = 0; i < tile.count; ++i) {
      rows_.prefetch(tile.next_ids[i]);
      put(rows_, tile.ids[i], sums_.get() + i * size, size);
    }
    clear(sums_.get(), N * size);
  }

 private:
  static constexpr int W = kLanes<T>;

  void add_wide(int count, const T* lanes, const T* own) const {
    const Layout<T> layout = layout_;
    for (int i = 0; i < count; ++i) {
      T* sum = sums_.get() + i * layout.size;
      for (Index h = 0, c = 0; h < layout.heads; ++h) {
        const Vec<T> factor = side_.factor(lanes, h, i);
        for (const Index end = c + layout.head; c < end; c += W) {
          store(sum + c, fma(factor, load(own + c), load(sum + c)));
        }
      }
    }
  }

  template <int N>
  NASC_INLINE void add_narrow(const T* lanes, const T* own) const {
    const Index heads = side_.narrow.heads, size = layout_.size;
    T* const sums = sums_.get();
    for (Index c = 0; c < size; c += W) {
      Vec<T> sum[N];
      NASC_UNROLL
      for (int i = 0; i < N; ++i) sum[i] = load(sums + i * size + c);
      for (Index h = 0; h < heads; ++h) {
        const Vec<T> row = load(own + h * size + c);
        NASC_UNROLL
        for (int i = 0; i < N; ++i) sum[i] = fma(splat(lanes[h * W + i]), row, sum[i]);
      }
      NASC_UNROLL
      for (int i = 0; i < N; ++i) store(sums + i * size + c, sum[i]);
    }
  }

  const Side<T>& side_;
  const Layout<T> layout_;
  const Rows<T> rows_;
  const Scratch<T> sums_;
};

// The state is the gradient of the query and that of `edge_query`.
template <class T>
class ByTarget : public Weights<T> {
  using Base = Weights<T>;
  using Base::W, Base::heads_, Base::span_, Base::tiles_, Base::values_, Base::factors_;

 public:
  explicit ByTarget(const Args& a)
      : Base(a),
        scale_(a.in.scale),
        is_shared_(a.is_shared),
        keys_(a.in.key, heads_),
        query_(a.in.query, keys_.wide),
        edge_query_(a.in.edge_query, keys_.narrow),
        grad_query_(a.grads.query, keys_.wide),
        grad_edge_query_(a.grads.edge_query, keys_.narrow),
        grad_key_edge_(a.grads.key_edge, keys_),
        grad_value_edge_(a.grads.value_edge, values_),
        grad_bias_(a.grads.bias, heads_),
        centre_(3 * span_) {}

  static Index state_size(const Args& a) { return Shape<T>(a.in.key, a.in.heads).size(); }

  void gather(Index row, Index begin, Index end, T* state) {
    const Index span = span_;
    T *const estimate = centre_.get() + span, *const rest = estimate + span;
    const bool is_hub = this->is_hub(row);
    grad_query_.prefetch_after(row);
    this->read_gradient(row);
    if (is_hub) {
      const T* centre = this->centres_ + row * heads_ * 2;
      for (Index c = 0; c < span; c += W, centre += 2) {
        store(estimate + c, splat(centre[0])), store(rest + c, splat(centre[1]));
      }
    } else {
      this->weigh(row, begin, end);
      this->centre(end - begin, centre_.get());
    }
    const T* query = grad_key_edge_ ? query_.read(row) : nullptr;
    const T* edge_query = grad_key_edge_ && edge_query_ ? edge_query_.read(row) : nullptr;
    clear(state, keys_.size());
    tiles_.for_each(begin, end, [&](const auto& tile, Index t) NASC_LAMBDA {
      const Mask<T> valid = first_lanes<T>(tile.count);
      T *ds = this->lanes(t), *p = ds + span;
      if (is_hub) factors_.template read<true>(tile, ds);
      if (is_hub) factors_.request(tile);
      for (Index c = 0; c < span; c += W) {
        const Vec<T> centred = load(ds + c) - load(estimate + c) - load(rest + c);
        store(ds + c, where(valid, load(p + c) * centred));
      }
      if (grad_bias_) grad_bias_.template write<true>(tile, ds), grad_bias_.request(tile);
      for (Index c = 0; c < span; c += W) store(ds + c, load(ds + c) * scale_);
      if (this->keep_) this->apply_keep(tile, p);
      factors_.template write<true>(tile, ds);
      if (grad_query_) keys_.template add<true>(tile, ds, state);
      if (grad_key_edge_) {
        grad_key_edge_.add(tile, ds, query, edge_query);
        if (is_shared_) grad_key_edge_.add(tile, p, this->grad_, this->narrow_grad_);
        grad_key_edge_.commit(tile);
      }
      if (grad_value_edge_) {
        grad_value_edge_.add(tile, p, this->grad_, this->narrow_grad_);
        grad_value_edge_.commit(tile);
      }
    });
  }

  void merge(T* state, const T* other) const { add_to(state, other, keys_.size()); }

  NASC_INLINE void finish(Index row, const T* state, T*) const {
    put(grad_query_, row, state, keys_.wide.size);
    put(grad_edge_query_, row, state + keys_.wide.size, keys_.narrow.size);
  }

 private:
  const T scale_;
  const bool is_shared_;
  Side<T> keys_;
  const Rows<T> query_, edge_query_, grad_query_, grad_edge_query_;
  const EdgeGradient<T> grad_key_edge_, grad_value_edge_;
  const EdgeColumns<T> grad_bias_;
  const Scratch<T> centre_;
};

// The state is the gradient of the key and that of the value.
template <class T>
class BySource {
 public:
  explicit BySource(const Args& a)
      : span_(a.in.heads * kLanes<T>),
        tiles_(a.by_source),
        queries_(queries(a), a.in.heads),
        grads_(grads(a), a.in.heads),
        grad_key_(a.grads.key, queries_.wide),
        grad_value_(a.grads.value, grads_.wide),
        factors_(a.factors, 2 * a.in.heads),
        lanes_(2 * span_) {}

  static Index state_size(const Args& a) {
    return Shape<T>(queries(a), a.in.heads).size() + Shape<T>(grads(a), a.in.heads).size();
  }

  static T* place(Index, T* state) { return state; }

  void gather(Index row, Index begin, Index end, T* state) {
    grad_key_.prefetch_after(row), grad_value_.prefetch_after(row);
    clear(state, queries_.size() + grads_.size());
    tiles_.for_each(begin, end, [&](const auto& tile, Index) NASC_LAMBDA {
      factors_.template read<true>(tile, lanes_.get());
      factors_.request(tile);
      if (grad_key_) queries_.template add<true>(tile, lanes_.get(), state);
      if (grad_value_) grads_.add(tile, lanes_.get() + span_, state + queries_.size());
    });
  }

  void merge(T* state, const T* other) const {
    add_to(state, other, queries_.size() + grads_.size());
  }

  NASC_INLINE void finish(Index row, const T* state, T*) const {
    put(grad_key_, row, state, queries_.size());
    put(grad_value_, row, state + queries_.size(), grads_.size());
  }

 private:
  static DotSide queries(const Args& a) { return {a.in.query, {}, a.in.key.channels, 0}; }
  static DotSide grads(const Args& a) { return {a.grad_out, {}, a.in.value.channels, 0}; }

  const Index span_;
  const Tiles<T> tiles_;
  Side<T> queries_, grads_;
  const Rows<T> grad_key_, grad_value_;
  const EdgeColumns<T> factors_;
  const Scratch<T> lanes_;
};

bool has_hubs(const Csr& csr) {
  for (Index row = 0; row < csr.rows; ++row) {
    if (csr.rowptr[row + 1] - csr.rowptr[row] > kHubEntries) return true;
  }
  return false;
}

}  // namespace

void dot_attention_backward(const Args& a, int threads) {
  with_wide(a.in.query, [&](auto zero) {
    using T = decltype(zero);
    const Layout<T> work = work_of<T>(a.in);
    if (has_hubs(a.by_target)) sweep_sparse<T, Hubs<T>>(a, a.by_target, work, threads);
    sweep_sparse<T, ByTarget<T>>(a, a.by_target, work, threads);
    if (a.grads.key.data || a.grads.value.data) {
      sweep_sparse<T, BySource<T>>(a, a.by_source, work, threads);
    }
  });
}

}  // namespace nasc::NASC_ISA
