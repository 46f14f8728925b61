// out[i] = sum_j softmax_j(scale query[i] . key[j] + bias) keep value[j], with the edges' operands.
// A thread owns whole targets, or pieces of a hub. It scores a run of edges, takes their softmax,
// and sums their values; a hub's pieces are merged as in an online softmax. For backward it keeps
// the scores and, per target and head, the largest score and the sum of exponentials.
#include "dot_attention_tiles.h"

namespace nasc::NASC_ISA {
namespace {

// The state is the weighted mean of the values and of their narrow operand, then a vector a head of
// the largest score, and one of the sum of exponentials.
template <class T>
class Forward {
 public:
  explicit Forward(const DotAttentionArgs& a)
      : heads_(a.in.heads),
        scale_(a.in.scale),
        rowptr_(a.csr.rowptr),
        tiles_(a.csr),
        keys_(a.in.key, heads_),
        values_(a.in.value, heads_),
        query_(a.in.query, keys_.wide),
        edge_query_(a.in.edge_query, keys_.narrow),
        out_(a.out, values_.wide),
        edge_sums_(a.edge_sums, values_.narrow),
        bias_(a.in.bias, heads_),
        keep_(a.in.keep, heads_),
        scores_(a.scores, heads_),
        stats_(static_cast<T*>(a.stats.data)),
        lanes_(tiles_.most() * heads_ * W),
        operand_(heads_ * W) {}

  static Index state_size(const DotAttentionArgs& a) {
    return Shape<T>(a.in.value, a.in.heads).size() + 2 * a.in.heads * W;
  }

  static T* place(Index, T* state) { return state; }

  void gather(Index row, Index begin, Index end, T* state) {
    const Index span = heads_ * W, count = (end - begin + W - 1) / W;
    T *const lanes = lanes_.get(), *const operand = operand_.get();
    query_.prefetch_after(row), edge_query_.prefetch_after(row), out_.prefetch_after(row);
    const T *query = query_.read(row), *edge_query = edge_query_ ? edge_query_.read(row) : nullptr;
    tiles_.for_each(begin, end, [&](const auto& tile, Index t) NASC_LAMBDA {
      keys_.dots(tile, query, edge_query, lanes + t * span);
      score(tile, lanes + t * span);
    });
    softmax(count, state + values_.size());
    clear(state, values_.size());
    tiles_.for_each(begin, end, [&](const auto& tile, Index t) NASC_LAMBDA {
      T* p = lanes + t * span;
      if (keep_) {
        keep_.template read<true>(tile, operand);
        for (Index c = 0; c < span; c += W) store(p + c, load(p + c) * load(operand + c));
      }
      values_.add(tile, p, state);
    });
  }

  void merge(T* state, const T* other) const {
    const Index size = values_.size(), span = heads_ * W;
    T *const own = state + size, *const shares = operand_.get();
    const T* theirs = other + size;
    for (Index c = 0; c < span; c += W) {
      const Vec<T> top = larger(load(own + c), load(theirs + c));
      const Vec<T> first = load(own + span + c) * exp_of_negative(load(own + c) - top);
      const Vec<T> second = load(theirs + span + c) * exp_of_negative(load(theirs + c) - top);
      const Vec<T> total = first + second;
      store(own + c, top), store(own + span + c, total);
      shares[c] = total[0] == 0 ? 0 : first[0] / total[0];
      shares[c + 1] = total[0] == 0 ? 0 : second[0] / total[0];
    }
    for_each_vector([&](Index c, auto factor) {
      store(state + c,
            fma(factor(shares, 0), load(state + c), factor(shares, 1) * load(other + c)));
    });
  }

  void finish(Index row, T* state, T*) const {
    const T *largest = state + values_.size(), *total = largest + heads_ * W;
    T* stats = stats_ + row * heads_ * 2;
    bool has_no_weight = false;
    for (Index h = 0; h < heads_; ++h) {
      stats[2 * h] = largest[h * W], stats[2 * h + 1] = total[h * W];
      has_no_weight |= total[h * W] == 0;
    }
    if (has_no_weight && rowptr_[row] < rowptr_[row + 1]) {  // Every score is -inf: 0 / 0.
      for_each_vector([&](Index c, auto factor) {
        store(state + c, factor(total, 0) == 0 ? splat(T(__builtin_nan(""))) : load(state + c));
      });
    }
    put(out_, row, state, values_.wide.size);
    put(edge_sums_, row, state + values_.wide.size, values_.narrow.size);
  }

 private:
  static constexpr int W = kLanes<T>;
  // Finite, so that a score of -inf has the weight 0 and not NaN.
  static constexpr T kLowest = sizeof(T) == sizeof(float) ? -__FLT_MAX__ : -__DBL_MAX__;

  // From products to scores, with -inf in the spare lanes.
  template <int N>
  NASC_INLINE void score(const Entries<N>& tile, T* lanes) const {
    const Index span = heads_ * W;
    const Mask<T> valid = first_lanes<T>(tile.count);
    const T* bias = bias_ ? operand_.get() : nullptr;
    if (bias) bias_.template read<true>(tile, operand_.get());
    if (bias) bias_.request(tile);
    if (keep_) keep_.request(tile);
    for (Index c = 0; c < span; c += W) {
      const Vec<T> product = load(lanes + c) * scale_;
      store(lanes + c,
            valid ? bias ? product + load(bias + c) : product : splat(-T(__builtin_inf())));
    }
    if (scores_) scores_.template write<false>(tile, lanes);
  }

  // From scores to weights. One loop over heads a phase, so that their dependency chains overlap.
  NASC_INLINE void softmax(Index count, T* largest) const {
    const Index span = heads_ * W;
    T *const lanes = lanes_.get(), *const end = lanes + count * span, *const total = largest + span;
    for (Index c = 0; c < span; c += W) {
      Vec<T> top = splat(kLowest);
      for (const T* at = lanes + c; at < end; at += span) top = larger(top, load(at));
      store(largest + c, lane_max(top));
    }
    for (Index c = 0; c < span; c += W) {
      const Vec<T> top = load(largest + c);
      Vec<T> sum{};
      for (T* at = lanes + c; at < end; at += span) {
        const Vec<T> weight = exp_of_negative(load(at) - top);
        store(at, weight), sum += weight;
      }
      store(total + c, lane_sum(sum));
    }
    for (Index c = 0; c < span; c += W) {
      const Vec<T> sum = load(total + c), inverse = where(sum != 0, 1 / sum);
      for (T* at = lanes + c; at < end; at += span) store(at, load(at) * inverse);
    }
  }

  // Calls `use(c, factor)` for each vector of the means. `factor(lanes, i)` is its heads' lane i.
  template <class Use>
  void for_each_vector(Use use) const {
    const Layout<T> wide = values_.wide, narrow = values_.narrow;
    for (Index c = 0; c < wide.size; c += W) {
      use(c, [&](const T* lanes, int i) { return values_.factor(lanes, c / wide.head, i); });
    }
    for (Index c = 0; c < narrow.size; c += W) {
      use(wide.size + c,
          [&](const T* lanes, int i) { return splat(lanes[c / narrow.head * W + i]); });
    }
  }

  const Index heads_;
  const T scale_;
  const Index* const rowptr_;
  const Tiles<T> tiles_;
  Side<T> keys_, values_;
  const Rows<T> query_, edge_query_, out_, edge_sums_;
  const EdgeColumns<T> bias_, keep_, scores_;
  T* const stats_;
  const Scratch<T> lanes_, operand_;
};

}  // namespace

void dot_attention(const DotAttentionArgs& a, int threads) {
  with_wide(a.in.query, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, Forward<T>>(a, a.csr, work_of<T>(a.in), threads);
  });
}

}  // namespace nasc::NASC_ISA
