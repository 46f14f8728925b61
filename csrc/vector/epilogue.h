// out = dropout(relu(y + bias)) + a x + b h, and the backward passes of its two halves.
// Each class does a row at a time. Backward keeps one bit an element of the first half.
#pragma once

#include "dropout.h"
#include "rows.h"

namespace nasc::NASC_ISA {

// A row's bits are whole bytes, and channel c has bit c % 8 of byte c / 8.
NASC_INLINE Index bytes_of_bits(Index channels) { return (channels + 7) / 8; }

// The bits of the vector at channel `c`. Vectors are written in order.
template <int W>
NASC_INLINE void put_bits(std::uint8_t* row, Index c, Index channels, unsigned bits) {
  const unsigned shift = W >= 8 ? 0 : c & 7;
  row[c >> 3] = (shift ? row[c >> 3] : 0) | bits << shift;
  if (W > 8 && c + 8 < channels) row[(c >> 3) + 1] = bits >> 8;
}

template <int W>
NASC_INLINE unsigned get_bits(const std::uint8_t* row, Index c, Index channels) {
  if (W > 8 && c + 8 < channels) return row[c >> 3] | row[(c >> 3) + 1] << 8;
  return row[c >> 3] >> (W >= 8 ? 0 : c & 7);
}

// The rows and shares of a skip term.
template <class T>
class MixRows {
 public:
  MixRows(const Mix& mix, Layout<T> layout, bool gate_a_channel)
      : x(mix.x, layout),
        h(mix.h, layout),
        by_channel(gate_a_channel ? mix.logits : Array{}, layout),
        by_node_(gate_a_channel ? nullptr : static_cast<const T*>(mix.logits.data)),
        a_(mix.a),
        b_(mix.b) {}

  NASC_INLINE void shares(Index row, Vec<T>& a, Vec<T>& b) const {
    a = splat(a_), b = splat(b_);
    if (by_node_) sigmoids(splat(by_node_[row]), a, b);
  }

  const Rows<T> x, h, by_channel;

 private:
  const T* const by_node_;
  const T a_, b_;
};

template <class T>
class Epilogue {
 public:
  explicit Epilogue(const EpilogueArgs& a)
      : a_(a),
        layout_(a.width),
        bias_(a.bias, layout_),
        y_(a.y, layout_),
        out_(a.out, layout_),
        mix_(a.mix, layout_, a.mix.logits.size == a.y.size) {}

  NASC_INLINE void row(Index row, T*) const {
    const bool gated = bool(mix_.by_channel);
    if (a_.dropout.on) return gated ? run<true, true>(row) : run<true, false>(row);
    gated ? run<false, true>(row) : run<false, false>(row);
  }

 private:
  template <bool kDropout, bool kByChannel>
  NASC_INLINE void run(Index row) const {
    constexpr int W = kLanes<T>;
    const T *y = y_.read(row), *bias = bias_.data;
    const T* x = mix_.x ? mix_.x.read(row) : nullptr;
    const T* h = mix_.h ? mix_.h.read(row) : nullptr;
    const T* logits = kByChannel ? mix_.by_channel.read(row) : nullptr;
    T* out = out_.draft(row);
    auto* bits = static_cast<std::uint8_t*>(a_.bits.data);
    const Index channels = layout_.channels;
    if (bits) bits += row * bytes_of_bits(channels);
    Vec<T> a, b;
    mix_.shares(row, a, b);
    Hash<T> counter{};
    for (int i = 0; i < W; ++i) counter[i] = i * kColumnStep;
    if (kDropout) counter += row_key<std::uint32_t>(a_.dropout, row, row >> 32);
    const std::uint32_t threshold = a_.dropout.threshold;
    const Vec<T> scale = splat(T(a_.dropout.scale));
    // Nothing is at or below NaN, so without ReLU all passes.
    const Vec<T> floor = splat(a_.relu ? T(0) : T(__builtin_nan("")));
    for (Index c = 0, size = layout_.size; c < size; c += W, counter += W * kColumnStep) {
      Vec<T> value = bias ? load(y + c) + load(bias + c) : load(y + c);
      Mask<T> passes = ~(value <= floor);
      if (kDropout) passes &= survives<T>(threshold, counter), value *= scale;
      value = where(passes, value);
      if (bits) put_bits<W>(bits, c, channels, to_bits<T>(passes));
      if (kByChannel) sigmoids(load(logits + c), a, b);
      if (x) value = fma(a, load(x + c), value);
      if (h) value = fma(b, load(h + c), value);
      store(out + c, value);
    }
    out_.commit(row);
  }

  const EpilogueArgs a_;
  const Layout<T> layout_;
  const Table<T> bias_;
  const Rows<T> y_, out_;
  const MixRows<T> mix_;
};

template <class T>
class EpilogueBackward {
 public:
  explicit EpilogueBackward(const EpilogueBackwardArgs& a)
      : layout_(a.width),
        grad_(a.grad_out, layout_),
        out_(a.grad_y, layout_),
        bits_(static_cast<const std::uint8_t*>(a.bits.data)),
        scale_(a.scale) {}

  NASC_INLINE void row(Index row, T*) const {
    into(row, out_.draft(row));
    out_.commit(row);
  }

  NASC_INLINE void into(Index row, T* out) const {
    const std::uint8_t* bits = bits_ + row * bytes_of_bits(layout_.channels);
    const T* grad = grad_.read(row);
    const Vec<T> scale = splat(scale_);
    for (Index c = 0; c < layout_.size; c += kLanes<T>) {
      const Mask<T> passes = from_bits<T>(get_bits<kLanes<T>>(bits, c, layout_.channels));
      store(out + c, where(passes, load(grad + c) * scale));
    }
  }

 private:
  const Layout<T> layout_;
  const Rows<T> grad_, out_;
  const std::uint8_t* const bits_;
  const T scale_;
};

// With g the skip term's gradient and t = a b g (x - h) the logits':
//   to_h = grad_h + b g (+ t w_h)      to_x = a g (+ t w_x)      (dw = sum t [x, h])
// The terms in brackets belong to a gate a node, whose t is summed over channels.
template <class T>
class GateBackward {
 public:
  explicit GateBackward(const GateBackwardArgs& a)
      : layout_(a.width),
        gate_(a.gate, layout_),
        grad_(a.grad_skip, layout_),
        grad_h_(a.grad_h, layout_),
        to_h_(a.to_h, layout_),
        to_x_(a.to_x, layout_),
        to_logits_(a.gate.data ? Array{} : a.to_gate, layout_),
        mix_(a.mix, layout_, !a.gate.data) {}

  NASC_INLINE void row(Index row, T* sums) const {
    if (!to_logits_) return run<false>(row, sums, nullptr);
    by_channel(row, to_logits_.draft(row));
    to_logits_.commit(row);
  }

  NASC_INLINE void by_channel(Index row, T* to_logits) const { run<true>(row, nullptr, to_logits); }

 private:
  template <bool kByChannel>
  NASC_INLINE void run(Index row, T* sums, T* to_logits) const {
    const Index size = layout_.size;
    const T *g = grad_.read(row), *x = mix_.x.read(row), *h = mix_.h.read(row), *w = gate_.data;
    const T* grad_h = grad_h_ ? grad_h_.read(row) : nullptr;
    const T* logits = kByChannel ? mix_.by_channel.read(row) : nullptr;
    T *to_h = to_h_.draft(row), *to_x = to_x_.draft(row);
    Vec<T> a, b, t{};
    mix_.shares(row, a, b);
    if (!kByChannel) {
      for (Index c = 0; c < size; c += kLanes<T>)
        t = fma(load(g + c), load(x + c) - load(h + c), t);
      t = a * b * lane_sum(t);
    }
    for (Index c = 0; c < size; c += kLanes<T>) {
      Vec<T> of_x{}, of_h = grad_h ? load(grad_h + c) : Vec<T>{};
      const Vec<T> grad = load(g + c);
      if (kByChannel) {
        sigmoids(load(logits + c), a, b);
        store(to_logits + c, a * b * grad * (load(x + c) - load(h + c)));
      } else {
        of_x = t * load(w + c);
        of_h = fma(t, load(w + size + c), of_h);
        store(sums + c, fma(t, load(x + c), load(sums + c)));
        store(sums + size + c, fma(t, load(h + c), load(sums + size + c)));
      }
      store(to_x + c, fma(a, grad, of_x));
      store(to_h + c, fma(b, grad, of_h));
    }
    to_h_.commit(row);
    to_x_.commit(row);
  }

  const Layout<T> layout_;
  const Table<T> gate_;
  const Rows<T> grad_, grad_h_, to_h_, to_x_, to_logits_;
  const MixRows<T> mix_;
};

}  // namespace nasc::NASC_ISA
