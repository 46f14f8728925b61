// out[i] = sum_j dropout(softmax_j(score)) x_src[j] + bias + addend[i], with an online softmax.
// A thread owns whole targets, or pieces of a hub. For backward it keeps, per target and head,
// the largest score and the sum of exponentials.
#include "tile.h"

namespace nasc::NASC_ISA {
namespace {

template <class T>
constexpr T kLowest = sizeof(T) == sizeof(float) ? -__FLT_MAX__ : -__DBL_MAX__;

// The state is the weighted sum, then a vector a head of the maximum, and one of partial sums.
template <class T, Score kScore>
class Forward : public Tile<T, kScore> {
  using Base = Tile<T, kScore>;
  using Base::W, Base::kV2, Base::in_, Base::csr_, Base::layout_, Base::keys_;

 public:
  explicit Forward(const AttentionArgs& a)
      : Base(a.in, a.csr, a.in.key_dst, kV2 ? a.in.x_src : a.in.key_src),
        bias_(a.bias, layout_),
        addend_(a.addend, layout_),
        out_(a.out, layout_),
        lanes_(in_.heads * W),
        stats_(static_cast<T*>(a.stats.data)),
        weights_(static_cast<T*>(a.weights.data)) {}

  static Index state_size(const AttentionArgs& a) {
    return a.in.heads * (padded<T>(a.in.channels) + 2 * W);
  }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) {
    clear(state, layout_.size + 2 * in_.heads * W);
    this->for_each_tile(row, begin, end, [&](auto n) {
      add_tile<decltype(n)::value>(state, this->first_ == begin);
    });
  }

  void merge(T* state, T* other) const {
    for (Index h = 0; h < in_.heads; ++h) {
      const Vec<T> top = larger(load(maximum(state, h)), load(maximum(other, h)));
      raise(state, h, top);
      raise(other, h, top);
      add_to(total(state, h), total(other, h), W);
    }
    add_to(state, other, layout_.size);
  }

  NASC_INLINE void finish(Index row, T* state, T*) {
    const T *addend = addend_ ? addend_.read(row) : nullptr, *bias = bias_.data;
    T* out = out_.draft(row);
    for (Index h = 0; h < in_.heads; ++h) {
      const Vec<T> sum = lane_sum(load(total(state, h))), scale = where(sum != 0, 1 / sum);
      stats_[(row * in_.heads + h) * 2] = *maximum(state, h);
      stats_[(row * in_.heads + h) * 2 + 1] = sum[0];
      for (Index c = h * layout_.head, end = c + layout_.head; c < end; c += W) {
        Vec<T> value = load(state + c) * scale;
        if (addend) value += load(addend + c);
        store(out + c, bias ? value + load(bias + c) : value);
      }
    }
    out_.commit(row);
    if (weights_) scores_to_weights(row);
  }

 private:
  NASC_INLINE T* maximum(T* state, Index h) const { return state + layout_.size + 2 * h * W; }
  NASC_INLINE T* total(T* state, Index h) const { return maximum(state, h) + W; }

  // Restates a head's sums against a higher maximum.
  NASC_INLINE void raise(T* state, Index h, Vec<T> top) const {
    const Vec<T> factor = exp_of_negative(load(maximum(state, h)) - top);
    store(maximum(state, h), top);
    store(total(state, h), load(total(state, h)) * factor);
    for (Index c = h * layout_.head, end = c + layout_.head; c < end; c += W) {
      store(state + c, load(state + c) * factor);
    }
  }

  // One loop over heads a phase, so that their long dependency chains overlap.
  template <int N>
  void add_tile(T* state, bool is_first) {
    const Index heads = in_.heads;
    T* lanes = lanes_.get();
    this->template fetch_keys<N>();
    for (Index h = 0; h < heads; ++h) {
      store(lanes + h * W, this->template scores<N>(h));
    }
    for (Index h = 0; h < heads; ++h) {
      const Vec<T> score = load(lanes + h * W), floor = splat(kLowest<T>);
      const Vec<T> counted = (this->valid_ & (score > floor)) ? score : floor;
      if (weights_) this->put_by_id(weights_, h, score);
      if (is_first) {
        store(maximum(state, h), lane_max(counted));
      } else if (to_bits<T>(counted > load(maximum(state, h)))) {
        raise(state, h, lane_max(counted));
      }
      const Vec<T> p = where(this->valid_, exp_of_negative(score - load(maximum(state, h))));
      store(total(state, h), load(total(state, h)) + p);
      store(lanes + h * W, this->dropped(h, p));
    }
    for (Index h = 0; h < heads; ++h) {
      keys_.template add_weighted<N, kV2 ? N / 2 : 0>(state, lanes + h * W, h * layout_.head,
                                                      (h + 1) * layout_.head);
    }
  }

  void scores_to_weights(Index row) {
    this->for_each_tile(row, csr_.rowptr[row], csr_.rowptr[row + 1], [&](auto) {
      for (Index h = 0; h < in_.heads; ++h) {
        const T* stats = stats_ + (row * in_.heads + h) * 2;
        const Vec<T> p = exp_of_negative(this->by_id(weights_, h) - stats[0]) / stats[1];
        this->put_by_id(weights_, h, this->dropped(h, p));
      }
    });
  }

  const Table<T> bias_;
  const Rows<T> addend_, out_;
  const Scratch<T> lanes_;
  T *const stats_, *const weights_;
};

}  // namespace

int vector_bytes() { return kVectorBytes; }

void attention(const AttentionArgs& a, int threads) { sweep_attention<Forward>(a, a.csr, threads); }

}  // namespace nasc::NASC_ISA
