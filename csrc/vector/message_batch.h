// The messages of a few entries of one row, made in stages that each pass over the whole batch.
// So each option is one short loop, and not a factor in the number of loops to compile.
#pragma once

#include "activations.h"
#include "sweep.h"

namespace nasc::NASC_ISA {

constexpr int kMostEntries = 16;
constexpr int kProductRows = 4;
constexpr Index kCachedElements = 1 << 16;  // A tensor of up to this many is not prefetched.

constexpr Index whole_blocks(Index rows) {
  return (rows + kProductRows - 1) / kProductRows * kProductRows;
}

template <class T>
struct Strided {
  T* data;
  Index row_step, col_step = 1;
};

template <int N, class T>
NASC_INLINE void product_block(Strided<const T> left, Strided<const T> right, Index inner,
                               Strided<T> out, bool adds) {
  constexpr int W = kLanes<T>;
  Vec<T> sums[kProductRows * N] = {};
  for (Index j = 0; j < inner; ++j, left.data += left.col_step, right.data += right.row_step) {
    NASC_UNROLL
    for (int i = 0; i < kProductRows * N; ++i) {
      sums[i] = fma(splat(left.data[i / N * left.row_step]), load(right.data + i % N * W), sums[i]);
    }
  }
  NASC_UNROLL
  for (int i = 0; i < kProductRows * N; ++i) {
    T* to = out.data + i / N * out.row_step + i % N * W;
    store(to, adds ? load(to) + sums[i] : sums[i]);
  }
}

// out = left right, or with `adds` that is added. `rows` is rounded up to whole blocks.
template <class T>
NASC_RARE void small_product(Strided<const T> left, Strided<const T> right, Index rows, Index inner,
                             Index cols, Strided<T> out, bool adds) {
  constexpr int W = kLanes<T>;
  for (Index c = 0; c < cols; c += 2 * W) {
    for (Index i = 0; i < rows; i += kProductRows) {
      const Strided<const T> a{left.data + i * left.row_step, left.row_step, left.col_step};
      const Strided<const T> b{right.data + c, right.row_step};
      const Strided<T> to{out.data + i * out.row_step + c, out.row_step};
      c + W < cols ? product_block<2>(a, b, inner, to, adds)
                   : product_block<1>(a, b, inner, to, adds);
    }
  }
}

template <class T>
class MessageBatch {
 public:
  static Layout<T> of_terms(const Messages& in) { return {in.heads, in.channels}; }
  static Layout<T> of_messages(const Messages& in) {
    return {in.is_pair ? 1 : in.heads, in.channels};
  }

 protected:
  static constexpr int W = kLanes<T>;
  static constexpr int kEdge = 3;  // The side of what has a row for each edge.
  using V = Vec<T>;

  // A tensor with a row for each index of one side, and each entry's row of it.
  struct Operand {
    Operand(const Array& array, Layout<T> layout, int side, int entries)
        : rows(array, layout, entries),
          side(side),
          far(static_cast<const char*>(array.size > kCachedElements ? array.data : nullptr)),
          bytes(layout.heads * layout.channels * (array.dtype > Dtype::f64 ? 2 : sizeof(T))) {}

    const Rows<T> rows;
    const int side;
    const char* const far;  // Its memory, unless that stays in the cache.
    const Index bytes;      // Of a row.
    const T* at[kMostEntries] = {};
  };

  MessageBatch(const Messages& in, const Csr& csr, int side, const Array& grad, const Array& kept)
      : in_(in),
        csr_(csr),
        last_(csr.rowptr[csr.rows] - 1),
        side_(side),
        parts_(1 + in.is_pair),
        terms_(of_terms(in)),
        layout_(of_messages(in)),
        width_(layout_.size),
        capacity_(whole_blocks(smaller<Index>(kMostEntries, 1 + 1023 / width_))),
        src_(in.src, terms_, Messages::kSource, capacity_),
        dst_(in.dst, terms_, Messages::kTarget, capacity_),
        edge_(in.proj.data ? Array{} : in.edge, terms_, in.edge_of_kind ? Messages::kKind : kEdge,
              capacity_),
        gate_(in.gate, terms_, in.gate_side, capacity_),
        grad_(grad, layout_, Messages::kTarget, capacity_),
        kept_(kept, {layout_.heads * (in.temperature.data ? 2 : 1), in.channels}, Messages::kTarget,
              capacity_),
        proj_(in.proj, terms_),
        temperature_(in.temperature, layout_),
        weights_(static_cast<const T*>(in.weight.data)),
        rank_(whole_blocks(proj_.count)),
        features_(capacity_ * rank_),
        buffer_((2 * parts_ + 2) * capacity_ * width_),
        lines_(7 * capacity_ * (terms_.size * sizeof(T) / 64 + 2)) {
    Operand* const all[] = {&src_, &dst_, &edge_, &gate_, &grad_, &kept_};
    for (Operand* each : all) {
      if (each->rows) (each->side == side ? own_[num_own_++] : others_[num_others_++]) = each;
    }
  }

  // Each of these is `width_` numbers for each entry of the batch.
  T* values(int part = 0) const { return buffer_.get() + part * capacity_ * width_; }
  T* slopes(int part = 0) const { return values(parts_ + part); }
  T* spare(int number) const { return values(2 * parts_ + number); }

  const Activation& act(int part) const { return part ? in_.second : in_.act; }

  // Calls `use(count)` on batches that cover the range in order, once their rows have been found.
  template <class Use>
  NASC_INLINE void in_batches(Index row, Index e, Index end, Use use) {
    for (int i = 0; i < num_own_ && e < end; ++i) {
      const T* own = own_[i]->rows.read(row);
      for (const T*& at : own_[i]->at) at = own;
    }
    for (; e < end; e += capacity_) {
      const int count = smaller<Index>(end - e, capacity_);
      locate(e, count);
      use(count);
      while (wanted_.next < wanted_.end) wanted_.fetch_one();
    }
  }

  // Leaves the activated sums in `values`, and in `slopes` the derivatives that are not 0 or 1.
  NASC_RARE void activate_sums(int count) {
    const Index width = width_;
    for (int part = 0; part < parts_; ++part) {
      const Index from = part * width;
      const bool is_relu = act(part).kind == Activation::kRelu;
      T* z = values(part);
      if (rank_) {  // It is summed apart, or each product would be rounded at the size of `src`.
        small_product<T>({features_.get(), rank_}, {proj_.data + from, terms_.size}, count,
                         proj_.count, width, {z, width}, false);
      }
      for (int k = 0; k < count; ++k, z += width) {
        const T *src = src_.at[k] + from, *gate = in_.is_gate_inside ? gate_.at[k] : nullptr;
        const T* dst = dst_.at[k] ? dst_.at[k] + from : nullptr;
        const T* edge = rank_ ? z : edge_.at[k] ? edge_.at[k] + from : nullptr;
        for (Index c = 0; c < width; c += W) {
          V sum = load(src + c);
          if (gate) sum *= load(gate + c);
          if (dst) sum += load(dst + c);
          if (edge) sum += load(edge + c);
          store(z + c, is_relu ? where(~(sum <= 0), sum) : sum);
        }
      }
      wanted_ = activate(act(part), values(part), slopes(part), count * width, wanted_);
    }
  }

  // What multiplies an entry's first activation, if anything does.
  NASC_INLINE const T* factor_of(int k) const {
    return in_.is_pair ? values(1) + k * width_ : in_.is_gate_inside ? nullptr : gate_.at[k];
  }

  NASC_INLINE V weight_of(int k, Index head) const {
    return splat<T>(weights_ ? weights_[ids_[k] * layout_.heads + head] : 1);
  }

  // The messages, which are the activations themselves or else are written to `to`.
  NASC_RARE const T* messages_in(T* to, int count) const {
    if (!factor_of(0) && !weights_ && in_.shift == 0) return values();
    const Layout<T> l = layout_;
    const V shift = splat<T>(in_.shift);
    for (int k = 0; k < count; ++k) {
      const T *from = values() + k * l.size, *factor = factor_of(k);
      for (Index h = 0; h < l.heads; ++h) {
        const V weight = weight_of(k, h);
        for (Index c = h * l.head; c < (h + 1) * l.head; c += W) {
          const V value = factor ? load(from + c) * load(factor + c) : load(from + c);
          store(to + k * l.size + c, value * weight + shift);
        }
      }
    }
    return to;
  }

  NASC_RARE void add_rows(T* sum, const T* rows, int count) const {
    const Index width = width_;
    for (Index c = 0; c < width; c += W) {
      V total = load(sum + c);
      for (int k = 0; k < count; ++k) total += load(rows + k * width + c);
      store(sum + c, total);
    }
  }

  const Messages in_;
  const Csr csr_;
  const Index last_;
  const int side_, parts_;
  const Layout<T> terms_, layout_;
  const Index width_;
  const int capacity_;
  Operand src_, dst_, edge_, gate_, grad_, kept_;
  const Table<T> proj_, temperature_;
  const T* const weights_;
  const Index rank_;  // The projection's, in whole blocks.
  const Scratch<T> features_, buffer_;
  const Scratch<const char*> lines_;  // Room for six operands', of which `kept` is twice as wide.
  Wanted wanted_ = {};
  Index now_[4][kMostEntries] = {},
        next_[4][kMostEntries] = {};  // Each entry's index on each side.
  const Index *const ids_ = now_[kEdge], *const next_ids_ = next_[kEdge];

 private:
  // The entries' indices on each side but the row's own.
  NASC_INLINE void look_up(Index e, int count, Index (*to)[kMostEntries]) const {
    Index* const cols = to[side_ == Messages::kTarget ? Messages::kSource : Messages::kTarget];
    Index* const thirds = to[side_ == Messages::kKind ? Messages::kSource : Messages::kKind];
    const auto *const col = csr_.col + e, *const third = in_.third;
    const Index* const ids = csr_.ids;
    for (int k = 0; k < count; ++k) {
      cols[k] = col[k];
      if (ids) to[kEdge][k] = ids[e + k];
      if (third) thirds[k] = third[ids[e + k]];
    }
  }

  // Finds each entry's rows, and asks for those of the entries that are one batch further on.
  NASC_RARE void locate(Index e, int count) {
    const Index later = smaller(e + capacity_, last_ + 1 - count), rank = proj_.count;
    look_up(e, count, now_), look_up(later, count, next_);
    const char** line = lines_.get();
    for (int i = 0; i < num_others_; ++i) {
      Operand& each = *others_[i];
      const Index *now = now_[each.side], *next = next_[each.side];
      for (int k = 0; each.far && k < count; ++k) {
        const char *from = each.far + next[k] * each.bytes, *const end = from + each.bytes;
        for (; from < end; from += 64) *line++ = from;
        if (each.bytes % 64) *line++ = end - 1;
      }
      if (each.rows.in_place()) {
        for (int k = 0; k < count; ++k) each.at[k] = each.rows.address(now[k]);
      } else {
        for (int k = 0; k < count; ++k) each.at[k] = each.rows.read(now[k], k);
      }
    }
    wanted_ = {lines_.get(), line};
    for (int k = 0; weights_ && k < count; ++k) {
      __builtin_prefetch(weights_ + next_ids_[k] * layout_.heads);
    }
    const Index latest = smaller(later + capacity_, last_ + 1 - count);
    for (int k = 0; in_.third && k < count; ++k)
      __builtin_prefetch(in_.third + csr_.ids[latest + k]);
    const T* features = static_cast<const T*>(in_.edge.data);
    for (int k = 0; rank && k < count; ++k) {
      prefetch_bytes(features + next_ids_[k] * rank, rank * sizeof(T));
      __builtin_memcpy(features_.get() + k * rank_, features + ids_[k] * rank, rank * sizeof(T));
    }
  }

  Operand *own_[6], *others_[6];
  int num_own_ = 0, num_others_ = 0;
};

}  // namespace nasc::NASC_ISA
