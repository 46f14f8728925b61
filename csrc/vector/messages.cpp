// m = act(src[j] + dst[i] + edge) gate weight, reduced over each target's edges, and its backward.
// A thread owns whole rows, or pieces of a hub. Backward is one pass over either direction, and
// recomputes m to the bit, so that a maximum's edges are those whose m equals it. Where it
// needs only a slope that is constant, or given by forward's signs, it reads no term of the sum.
// These loops are for the forms whose time goes to memory: without an activation or with a ReLU.
// All others go to messages_staged.cpp.
#include "../messages.h"

#include "epilogue.h"
#include "extremes.h"
#include "sweep.h"

namespace nasc::NASC_ISA {

void staged_messages(const MessagesArgs&, int threads);
void staged_messages_backward(const MessagesBackwardArgs&, int threads);

namespace {

constexpr int kGroup = 4;  // Edges that share a load and a store of a row's state.
constexpr Index kAhead = 8;

// With `Plain` the message is only `src[j] weight`.
template <class T, bool Plain>
class Message {
 protected:
  static constexpr int W = kLanes<T>;
  using V = Vec<T>;

  struct Operands {
    const T *src, *dst, *gate, *edge, *features, *weight;
    std::uint8_t* signs;
  };

  Message(const Messages& in, const Csr& csr, bool by_source)
      : in_(in),
        csr_(csr),
        last_(csr.rowptr[csr.rows] - 1),
        by_source_(by_source),
        own_gate_(by_source == (in.gate_side == Messages::kSource)),
        sign_(in.extreme),
        layout_(in.heads, in.channels),
        head_bytes_(bytes_of_bits(in.channels)),
        src_(in.src, layout_, kGroup),
        dst_(in.dst, layout_),
        gate_(in.gate, layout_),
        edge_(in.proj.data ? Array{} : in.edge, layout_),
        proj_(in.proj, layout_),
        projected_(proj_.data ? layout_.size : 0) {}

  NASC_INLINE Operands of_row(Index row) const {
    Operands o{};
    if (by_source_ && src_) o.src = src_.read(row);
    if (!Plain && !by_source_ && dst_) o.dst = dst_.read(row);
    if (!Plain && own_gate_ && gate_) o.gate = gate_.read(row);
    return o;
  }

  NASC_INLINE Operands of_entry(Operands o, Index e, int slot) const {
    const Index ahead = smaller(e + kAhead, last_), other = csr_.col[e], next = csr_.col[ahead];
    if (!by_source_ && src_) src_.prefetch(next), o.src = src_.read(other, slot);
    if (in_.weight.data) {
      const T* weights = static_cast<const T*>(in_.weight.data);
      __builtin_prefetch(weights + csr_.ids[ahead] * in_.heads);
      o.weight = weights + csr_.ids[e] * in_.heads;
    }
    if constexpr (!Plain) {
      if (by_source_ && dst_) dst_.prefetch(next), o.dst = dst_.read(other);
      if (!own_gate_ && gate_) gate_.prefetch(next), o.gate = gate_.read(other);
      if (edge_) edge_.prefetch(csr_.ids[ahead]), o.edge = edge_.read(csr_.ids[e]);
      if (proj_.data) {
        const T* features = static_cast<const T*>(in_.edge.data);
        __builtin_prefetch(features + csr_.ids[ahead] * proj_.count);
        o.features = features + csr_.ids[e] * proj_.count;
        if (src_) o.edge = project(o.features);
      }
      if (in_.signs) {
        const Index bytes = in_.heads * head_bytes_;
        prefetch_bytes(in_.signs + csr_.ids[ahead] * bytes, bytes);
        o.signs = in_.signs + csr_.ids[e] * bytes;
      }
    }
    return o;
  }

  // An edge's term is summed apart, or each product would be rounded at the size of `src`.
  NASC_RARE const T* project(const T* features) const {
    Index c = 0;
    for (; c + 4 * W <= layout_.size; c += 4 * W) project<4>(features, c);
    for (; c < layout_.size; c += W) project<1>(features, c);
    return projected_.get();
  }

  template <int N>
  NASC_INLINE void project(const T* features, Index c) const {
    V sums[N] = {};
    for (Index k = 0; k < proj_.count; ++k) {
      const T* row = proj_.data + k * layout_.size + c;
      NASC_UNROLL
      for (int i = 0; i < N; ++i) sums[i] = fma(splat(features[k]), load(row + i * W), sums[i]);
    }
    NASC_UNROLL
    for (int i = 0; i < N; ++i) store(projected_.get() + c + i * W, sums[i]);
  }

  // Calls `use(Count<N>, e)` on groups of entries that cover the range in order.
  template <class Use>
  static NASC_INLINE void in_groups(Index e, Index end, Use use) {
    if constexpr (Plain) {
      for (; e + kGroup <= end; e += kGroup) use(Count<kGroup>{}, e);
    }
    for (; e < end; ++e) use(Count<1>{}, e);
  }

  // The two ReLUs have loops of their own, whose signs and masks would slow the others.
  bool has_kink() const { return in_.act.kind != Activation::kIdentity; }

  // The activation at channel `c`, and its derivative.
  template <bool Kink>
  NASC_INLINE V activated(const Operands& o, Index c, V& slope) const {
    V z = load(o.src + c);
    slope = splat<T>(1);
    if constexpr (Plain) return z;
    if (o.dst) z += load(o.dst + c);
    if (o.edge) z += load(o.edge + c);
    if constexpr (Kink) {
      if (in_.act.kind == Activation::kRelu) {
        slope = where(~(z <= 0), slope);
        return where(~(z <= 0), z);
      }
      slope = z > 0 ? slope : splat<T>(in_.act.slope);
      return z * slope;
    }
    return z;
  }

  static NASC_INLINE V gated(const Operands& o, Index c, V value) {
    return !Plain && o.gate ? value * load(o.gate + c) : value;
  }

  static NASC_INLINE V weight_of(const Operands& o, Index head) {
    return splat<T>(o.weight ? o.weight[head] : 1);
  }

  const Messages in_;
  const Csr csr_;
  const Index last_;
  const bool by_source_, own_gate_;
  const T sign_;  // A minimum is the maximum of -m.
  const Layout<T> layout_;
  const Index head_bytes_;
  const Rows<T> src_, dst_, gate_, edge_;
  const Table<T> proj_;
  const Scratch<T> projected_;
};

// The state is the sum, or the maximum and then how many edges have it.
template <class T, bool Plain, bool Extreme>
class Forward : Message<T, Plain> {
  using Base = Message<T, Plain>;
  using Base::layout_, Base::W;
  using V = Vec<T>;

 public:
  explicit Forward(const MessagesArgs& a)
      : Base(a.in, a.csr, false),
        out_(a.out, layout_),
        best_(a.best, layout_),
        ties_(a.ties, layout_) {}

  static Index state_size(const MessagesArgs& a) {
    return (1 + Extreme) * Layout<T>(a.in.heads, a.in.channels).size;
  }

  NASC_INLINE T* place(Index row, T* state) const { return Extreme ? state : out_.draft(row); }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) const {
    if constexpr (!Plain) {
      if (this->has_kink()) return gather<true>(row, begin, end, state);
    }
    gather<false>(row, begin, end, state);
  }

  template <bool Kink>
  void gather(Index row, Index begin, Index end, T* state) const {
    const Layout<T> l = layout_;
    for (Index c = 0; c < l.size; c += W) {
      store(state + c, splat<T>(Extreme ? -__builtin_inf() : 0));
      if (Extreme) store(state + l.size + c, V{});
    }
    const auto own = this->of_row(row);
    Base::in_groups(begin, end, [&](auto count, Index e) NASC_LAMBDA {
      constexpr int N = decltype(count)::value;
      typename Base::Operands o[N];
      NASC_UNROLL
      for (int k = 0; k < N; ++k) o[k] = this->of_entry(own, e + k, k);
      for (Index h = 0; h < l.heads; ++h) {
        V weight[N], slope;
        NASC_UNROLL
        for (int k = 0; k < N; ++k)
          weight[k] = Base::weight_of(o[k], h) * (Extreme ? this->sign_ : 1);
        for (Index c = h * l.head; c < (h + 1) * l.head; c += W) {
          V total = load(state + c), ties = Extreme ? load(state + l.size + c) : V{};
          NASC_UNROLL
          for (int k = 0; k < N; ++k) {
            const V value = Base::gated(o[k], c, this->template activated<Kink>(o[k], c, slope));
            if (Kink && !Extreme && o[k].signs) {
              put_bits<W>(o[k].signs + h * this->head_bytes_, c - h * l.head, l.channels,
                          to_bits<T>(slope == 1));
            }
            if constexpr (Extreme) {
              contend(total, ties, value * weight[k], splat<T>(1));
            } else {
              total = fma(value, weight[k], total);
            }
          }
          store(state + c, total);
          if (Extreme) store(state + l.size + c, ties);
        }
      }
    });
  }

  void merge(T* state, const T* other) const {
    Extreme ? merge_extremes(state, other, layout_.size) : add_to(state, other, layout_.size);
  }

  NASC_INLINE void finish(Index row, const T* state, T*) const {
    if constexpr (Extreme) {
      finish_extremes(state, layout_.size, this->sign_, out_.draft(row), best_.draft(row),
                      ties_.draft(row));
      best_.commit(row), ties_.commit(row);
    }
    out_.commit(row);
  }

 private:
  const Rows<T> out_, best_, ties_;
};

// The state is a row each for the gradients of the row's own features, its gate and `proj`.
template <class T, bool Plain, bool Extreme>
class Backward : Message<T, Plain> {
  using Base = Message<T, Plain>;
  using Base::layout_, Base::W, Base::csr_, Base::by_source_, Base::proj_, Base::last_;
  using V = Vec<T>;

 public:
  explicit Backward(const MessagesBackwardArgs& a)
      : Base(a.in, a.csr, a.side == Messages::kSource),
        grad_(a.grad, layout_, kGroup),
        best_(a.best, layout_, kGroup),
        to_own_(a.grad_own, layout_),
        to_gate_(a.grad_gate, layout_),
        to_edge_(proj_.data ? Array{} : a.grad_edge, layout_),
        to_features_(static_cast<T*>(proj_.data ? a.grad_edge.data : nullptr)),
        to_weight_(static_cast<T*>(a.grad_weight.data)),
        size_(state_size(a)),
        dz_(layout_.size),
        last_lanes_(first_lanes<T>(W - (layout_.head - layout_.channels))) {}

  static Index state_size(const MessagesBackwardArgs& a) {
    const Index rows = Plain ? 1 : 2 + a.grad_proj.size / (a.in.heads * a.in.channels);
    return rows * Layout<T>(a.in.heads, a.in.channels).size;
  }

  static T* place(Index, T* state) { return state; }

  NASC_INLINE void gather(Index row, Index begin, Index end, T* state) const {
    if constexpr (!Plain) {
      if (this->has_kink()) return gather<true>(row, begin, end, state);
    }
    gather<false>(row, begin, end, state);
  }

  template <bool Kink>
  void gather(Index row, Index begin, Index end, T* state) const {
    const Layout<T> l = layout_;
    clear(state, size_);
    if (begin == end) return;
    // ReLU stops even an infinite gradient.
    const bool is_relu = this->in_.act.kind == Activation::kRelu;
    const auto own = this->of_row(row);
    const T* own_grad = by_source_ ? nullptr : grad_.read(row);
    const T* own_best = by_source_ || !Extreme ? nullptr : best_.read(row);
    Base::in_groups(begin, end, [&](auto count, Index e) NASC_LAMBDA {
      constexpr int N = decltype(count)::value;
      typename Base::Operands o[N];
      const T *grad[N], *best[N];
      NASC_UNROLL
      for (int k = 0; k < N; ++k) {
        const Index ahead = smaller(e + k + kAhead, last_);
        o[k] = this->of_entry(own, e + k, k), grad[k] = own_grad, best[k] = own_best;
        if (to_weight_) __builtin_prefetch(to_weight_ + csr_.ids[ahead] * l.heads, 1);
        if (!Plain && to_edge_) to_edge_.prefetch(csr_.ids[ahead]);
        if (!by_source_) continue;
        grad_.prefetch(csr_.col[ahead]), grad[k] = grad_.read(csr_.col[e + k], k);
        if (Extreme) best_.prefetch(csr_.col[ahead]), best[k] = best_.read(csr_.col[e + k], k);
      }
      T* dz = !Plain && to_edge_ ? to_edge_.draft(csr_.ids[e]) : dz_.get();
      for (Index h = 0; h < l.heads; ++h) {
        if (!Extreme && !this->src_) {
          add_by_slope<N>(o, grad, h, dz, state);
          continue;
        }
        V weight[N], dots[N] = {}, slope;
        NASC_UNROLL
        for (int k = 0; k < N; ++k) weight[k] = Base::weight_of(o[k], h);
        for (Index c = h * l.head; c < (h + 1) * l.head; c += W) {
          V total = load(state + c);
          NASC_UNROLL
          for (int k = 0; k < N; ++k) {
            const V act = this->template activated<Kink>(o[k], c, slope),
                    value = Base::gated(o[k], c, act);
            V g = load(grad[k] + c);
            if (Extreme) g *= where(value * weight[k] == load(best[k] + c), splat<T>(1));
            if constexpr (Plain) {
              dots[k] = fma(g, value, dots[k]);
              total = fma(g, weight[k], total);
            } else {
              if (to_weight_) dots[k] = fma(g, unpadded(value, c - h * l.head), dots[k]);
              g *= weight[k];
              if (to_gate_) store(state + l.size + c, fma(g, act, load(state + l.size + c)));
              g = Base::gated(o[k], c, g);
              g = Kink && is_relu ? where(slope != 0, g) : g * slope;
              store(dz + c, g), total += g;
            }
          }
          store(state + c, total);
        }
        if (!to_weight_) continue;
        const V sums = sum_each<smaller_of(N, W)>(dots);
        NASC_UNROLL
        for (int k = 0; k < N; ++k) {
          to_weight_[csr_.ids[e + k] * l.heads + h] = k < W ? sums[k % W] : lane_sum(dots[k])[0];
        }
      }
      if (!Plain && to_edge_) to_edge_.commit(csr_.ids[e]);
      if (!Plain && proj_.data) project_back(csr_.ids[e], o[0].features, dz, state + 2 * l.size);
    });
  }

  void merge(T* state, const T* other) const { add_to(state, other, size_); }

  NASC_INLINE void finish(Index row, const T* state, T* sums) const {
    const Index size = layout_.size;
    const auto write = [&](const Rows<T>& to, const T* from) NASC_LAMBDA {
      if (!to) return;
      __builtin_memcpy(to.draft(row), from, size * sizeof(T));
      to.commit(row);
    };
    write(to_own_, state);
    if constexpr (!Plain) {
      write(to_gate_, state + size);
      add_to(sums, state + 2 * size, size_ - 2 * size);
    }
  }

 private:
  static constexpr int smaller_of(int a, int b) { return a < b ? a : b; }

  // An infinite weight or edge feature leaves NaN in the padding, which no sum over lanes may take.
  NASC_INLINE V unpadded(V value, Index channel) const {
    return channel + W > layout_.channels ? where(last_lanes_, value) : value;
  }

  // One head's part where the messages are not recomputed.
  template <int N>
  NASC_INLINE void add_by_slope(const typename Base::Operands* o, const T* const* grad, Index h,
                                T* dz, T* state) const {
    const Index first = h * layout_.head, size = layout_.head, channels = layout_.channels;
    const bool is_relu = this->in_.act.kind == Activation::kRelu;
    const V low = splat<T>(this->in_.act.slope);
    const std::uint8_t* signs = Plain || !o->signs ? nullptr : o->signs + h * this->head_bytes_;
    V weight[N];
    NASC_UNROLL
    for (int k = 0; k < N; ++k) weight[k] = Base::weight_of(o[k], h);
    for (Index c = 0; c < size; c += W) {
      V total = load(state + first + c);
      if constexpr (Plain) {
        NASC_UNROLL
        for (int k = 0; k < N; ++k) total = fma(load(grad[k] + first + c), weight[k], total);
      } else {
        V g = load(*grad + first + c) * *weight;
        if (signs) g = from_bits<T>(get_bits<W>(signs, c, channels)) ? g : is_relu ? V{} : g * low;
        store(dz + first + c, g), total += g;
      }
      store(state + first + c, total);
    }
  }

  NASC_INLINE void project_back(Index id, const T* features, const T* dz, T* to_proj) const {
    const Index size = layout_.size;
    for (Index k = 0; size_ > 2 * size && k < proj_.count; ++k, to_proj += size) {
      const V feature = splat(features[k]);
      for (Index c = 0; c < size; c += W)
        store(to_proj + c, fma(feature, load(dz + c), load(to_proj + c)));
    }
    for (Index k = 0; to_features_ && k < proj_.count; ++k) {
      V sum{};
      for (Index c = 0; c < size; c += W)
        sum = fma(unpadded(load(dz + c), c), load(proj_.data + k * size + c), sum);
      to_features_[id * proj_.count + k] = lane_sum(sum)[0];
    }
  }

  const Rows<T> grad_, best_, to_own_, to_gate_, to_edge_;
  T *const to_features_, *const to_weight_;
  const Index size_;
  const Scratch<T> dz_;
  const Mask<T> last_lanes_;
};

template <template <class, bool, bool> class Kernel, class Args>
void dispatch(const Args& a, const Array& features, bool is_plain, int threads, Array total = {}) {
  const Messages& in = a.in;
  with_wide(features, [&](auto zero) {
    using T = decltype(zero);
    const Layout<T> layout(in.heads, in.channels);
    if (is_plain && in.extreme)
      return sweep_sparse<T, Kernel<T, true, true>>(a, a.csr, layout, threads);
    if (is_plain) return sweep_sparse<T, Kernel<T, true, false>>(a, a.csr, layout, threads);
    if (in.extreme)
      return sweep_sparse<T, Kernel<T, false, true>>(a, a.csr, layout, threads, total);
    sweep_sparse<T, Kernel<T, false, false>>(a, a.csr, layout, threads, total);
  });
}

bool is_plain(const Messages& in) {
  return !in.dst.data && !in.edge.data && !in.gate.data && !in.act.kind;
}

bool is_staged(const Messages& in) {
  return in.act.kind > Activation::kLeakyRelu || in.is_pair || in.is_gate_inside || in.third ||
         in.temperature.data || in.shift != 0;
}

}  // namespace

void messages(const MessagesArgs& a, int threads) {
  if (is_staged(a.in)) return staged_messages(a, threads);
  dispatch<Forward>(a, a.in.src, is_plain(a.in), threads);
}

void messages_backward(const MessagesBackwardArgs& a, int threads) {
  if (is_staged(a.in)) return staged_messages_backward(a, threads);
  dispatch<Backward>(a, a.grad, is_plain(a.in) && !a.grad_edge.data, threads, a.grad_proj);
}

}  // namespace nasc::NASC_ISA
