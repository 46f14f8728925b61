// What the three attention passes share. They take a row's edges a tile at a time, one edge a
// lane, so that a head's softmax arithmetic is a few vector operations for the whole tile.
// All of them get their scores from this file, bit for bit the same.
#pragma once

#include "dropout.h"
#include "sweep.h"

namespace nasc::NASC_ISA {

enum class Score { gat, gatv2, gatv2_with_edges };

// 16 lanes have more addresses than there are registers. Reading each where it is used costs less
// than the compiler's way, which is to park them in vector registers.
#ifdef __AVX512F__
template <class T>
using Address = const T* volatile;
#else
template <class T>
using Address = const T*;
#endif

// The rows of a tile's neighbours. Each is read by two loops, and each loop asks memory for half
// of the next tile's rows as it goes: requests made all at once would stall the arithmetic.
template <class T>
class Neighbours {
 public:
  static constexpr int W = kLanes<T>;

  Neighbours(const Array& array, Layout<T> layout) : rows_(array, layout, W), zeros_(layout.size) {}

  // Spare lanes read zeros. `upcoming` is the columns a tile from now.
  template <int N, class Column>
  NASC_INLINE void fetch(const Column* col, int count, const Column* upcoming) {
    if (!rows_.in_place()) return convert(col, count, N, upcoming);
    NASC_UNROLL
    for (int i = 0; i < N; ++i) {
      at[i] = i < count ? rows_.address(col[i]) : zeros_.get();
      next_[i] = rows_.address(upcoming[i]);
    }
  }

  template <int kFrom, int kTo>
  NASC_INLINE void request(Index c) const {
    NASC_UNROLL
    for (int i = kFrom; i < kTo; ++i) __builtin_prefetch(next_[i] + c);
  }

  // Lane i is `own . at[i]` over one head. It requests the first `kRequests` rows.
  template <int N, int kRequests>
  NASC_INLINE Vec<T> dots(const T* own, Index begin, Index end) const {
    Vec<T> sum[N] = {};
    for (Index c = begin; c < end; c += W) {
      request<0, kRequests>(c);
      const Vec<T> factor = load(own + c);
      NASC_UNROLL
      for (int i = 0; i < N; ++i) sum[i] = fma(factor, load(at[i] + c), sum[i]);
    }
    return sum_each<N>(sum);
  }

  // `sum += weight[i] at[i]` over one head. It requests the rows from `kRequested` on.
  template <int N, int kRequested>
  NASC_INLINE void add_weighted(T* sum, const T* weight, Index begin, Index end) const {
    Vec<T> factor[N];
    NASC_UNROLL
    for (int i = 0; i < N; ++i) factor[i] = splat(weight[i]);
    for (Index c = begin; c < end; c += W) {
      request<kRequested, N>(c);
      Vec<T> tile = factor[0] * load(at[0] + c);  // Summed on its own, for accuracy.
      NASC_UNROLL
      for (int i = 1; i < N; ++i) tile = fma(factor[i], load(at[i] + c), tile);
      store(sum + c, load(sum + c) + tile);
    }
  }

  Address<T> at[W];

 private:
  template <class Column>
  NASC_RARE void convert(const Column* col, int count, int lanes, const Column* upcoming) {
    for (int i = 0; i < lanes; ++i) {
      if (i < count) rows_.prefetch(upcoming[i]);
      const T* row = i < count ? rows_.read(col[i], i) : zeros_.get();
      at[i] = row, next_[i] = row;
    }
  }

  const Rows<T> rows_;
  const Scratch<T> zeros_;
  Address<T> next_[W];
};

template <class T, Score kScore>
class Tile {
 public:
  static T* place(Index, T* state) { return state; }

 protected:
  static constexpr int W = kLanes<T>;
  static constexpr bool kV2 = kScore != Score::gat, kEdgeRows = kScore == Score::gatv2_with_edges;

  // `own_key` belongs to the pattern's rows and `other_key` to its columns.
  Tile(const Attention& in, const Csr& csr, const Array& own_key, const Array& other_key)
      : in_(in),
        csr_(csr),
        layout_(in.heads, in.channels),
        stored_(in.heads, in.stored_channels),
        att_(in.att, layout_),
        proj_(in.edge_proj, layout_),
        own_(kV2 ? own_key : Array{}, stored_),
        keys_(kV2 ? other_key : in.x_src, stored_),
        minus_own_(layout_.size),
        edge_attr_(static_cast<const T*>(in.edge_attr.data)),
        own_scores_(static_cast<const T*>(own_key.data)),
        other_scores_(static_cast<const T*>(other_key.data)),
        entries_(csr.rowptr[csr.rows]),
        edges_(kEdgeRows && !proj_.data ? in.edge_attr : Array{}, layout_, W),
        projected_(kEdgeRows ? W * layout_.size : 0),
        slopes_(2 * layout_.size) {
    for (Index c = 0; kV2 && c < layout_.size; ++c) {
      slopes_.get()[c] = -att_.data[c];
      slopes_.get()[layout_.size + c] = -att_.data[c] * T(in.slope);
    }
  }

  // Calls `visit(Count<N>)` for each tile of these entries; N is at least the tile's `count_`.
  template <class Visit>
  NASC_INLINE void for_each_tile(Index row, Index begin, Index end, Visit visit) {
    row_ = row;
    if (kV2) {
      own_row_ = own_.read(row);
      T* minus = minus_own_.get();
      for (Index c = 0; c < layout_.size; c += W) store(minus + c, 0 - load(own_row_ + c));
    }
    for (first_ = begin; first_ < end; first_ += W) {
      count_ = smaller<Index>(W, end - first_);
      valid_ = first_lanes<T>(count_);
      col_ = csr_.col + first_, upcoming_ = col_ + W;
      if (first_ + 2 * W > entries_) pad_columns();
      if (in_.dropout.on) hash_ids();
      if (W >= 8 && count_ <= W / 4) {
        visit(Count<(W >= 8 ? W / 4 : W / 2)>{});
      } else if (count_ <= W / 2) {
        visit(Count<W / 2>{});
      } else {
        visit(Count<W>{});
      }
    }
  }

  // Points `keys_`, and the edges' rows, at this tile.
  template <int N>
  NASC_INLINE void fetch_keys() {
    keys_.template fetch<N>(col_, count_, upcoming_);
    for (int i = 0; kEdgeRows && i < N; ++i) edge_[i] = i < count_ ? edge_row(i) : keys_.at[i];
  }

  // Minus LeakyReLU's argument. Never -0, so its sign bit says exactly that the argument is > 0.
  NASC_INLINE Vec<T> minus_z(Vec<T> minus_own, int i, Index c) const {
    const Vec<T> nodes = minus_own - load(keys_.at[i] + c);
    return kEdgeRows ? nodes - load(edge_[i] + c) : nodes;
  }

  NASC_INLINE Mask<T> is_positive(Vec<T> minus_own, int i, Index c) const {
    return kEdgeRows ? minus_z(minus_own, i, c) < 0 : minus_own < load(keys_.at[i] + c);
  }

  // A head's scores, with any value in the spare lanes.
  template <int N>
  NASC_INLINE Vec<T> scores(Index head) {
    if constexpr (kV2) {
      const T *minus_own = minus_own_.get(), *steep = slopes_.get(), *flat = steep + layout_.size;
      Vec<T> sum[N] = {};
      const Index begin = head * layout_.head;
      for (Index c = begin; c < begin + layout_.head; c += W) {
        keys_.template request<0, N / 2>(c);
        const Vec<T> own = load(minus_own + c), above = load(steep + c), below = load(flat + c);
        NASC_UNROLL
        for (int i = 0; i < N; ++i) {
          const Vec<T> z = minus_z(own, i, c);
          sum[i] = fma(by_sign(z, above, below), z, sum[i]);
        }
      }
      return sum_each<N>(sum);
    } else {
      Vec<T> z = own_scores_[row_ * in_.heads + head] + by_col<N>(other_scores_ + head, in_.heads);
      for (int i = 0; head == 0 && i < N; ++i)
        __builtin_prefetch(other_scores_ + upcoming_[i] * in_.heads);
      if (edge_attr_) z += by_id(edge_attr_, head);
      positive_ = z > 0;
      return positive_ ? z : z * T(in_.slope);
    }
  }

  // What dropout multiplies a head's weights by.
  NASC_INLINE Vec<T> dropped(Index head, Vec<T> value) const {
    if (!in_.dropout.on) return value;
    const Hash<T> counter = hash_keys_ + std::uint32_t(head) * kColumnStep;
    return value * where(survives<T>(in_.dropout.threshold, counter), splat(T(in_.dropout.scale)));
  }

  template <int N>
  NASC_INLINE Vec<T> by_col(const T* table, Index stride) const {
    Vec<T> value{};
    NASC_UNROLL
    for (int i = 0; i < N; ++i) value[i] = table[col_[i] * stride];
    return value;
  }

  NASC_RARE Vec<T> by_id(const T* table, Index head) const {
    Vec<T> value{};
    for (int i = 0; i < count_; ++i) value[i] = table[id_of(i) * in_.heads + head];
    return value;
  }

  NASC_RARE void put_by_id(T* table, Index head, Vec<T> value) const {
    for (int i = 0; i < count_; ++i) table[id_of(i) * in_.heads + head] = value[i];
  }

  // Spare lanes repeat the last edge.
  NASC_INLINE Index id_of(int i) const { return csr_.ids[first_ + smaller(i, count_ - 1)]; }

  const Attention in_;
  const Csr csr_;
  const Layout<T> layout_, stored_;
  const Table<T> att_, proj_;
  const Rows<T> own_;
  Neighbours<T> keys_;  // For GAT, whose keys are scalars, the rows of x_src.
  const Scratch<T> minus_own_;
  const T *const edge_attr_, *const own_scores_, *const other_scores_;
  const T *own_row_ = nullptr, *edge_[W];
  const std::int32_t *col_, *upcoming_;  // A vector's worth of valid columns each.
  Index row_, first_;
  int count_;
  Mask<T> valid_, positive_;  // The second is GAT's z > 0, for the head last scored.

 private:
  // Near the pattern's end, where reading on would leave the array.
  NASC_RARE void pad_columns() {
    for (int i = 0; i < W; ++i) last_columns_[i] = col_[smaller(i, count_ - 1)];
    col_ = upcoming_ = last_columns_;
  }

  NASC_RARE void hash_ids() {
    Hash<T> low{}, high{};
    NASC_UNROLL
    for (int i = 0; i < W; ++i) low[i] = id_of(i), high[i] = id_of(i) >> 32;
    hash_keys_ = row_key(in_.dropout, low, high);
  }

  const T* edge_row(int i) const {
    if (!proj_.data) return edges_.read(id_of(i), i);
    const T* attr = edge_attr_ + id_of(i) * proj_.count;
    T* row = projected_.get() + i * layout_.size;
    for (Index c = 0; c < layout_.size; c += W) {
      Vec<T> sum{};
      for (Index k = 0; k < proj_.count; ++k) {
        sum = fma(splat(attr[k]), load(proj_.data + k * layout_.size + c), sum);
      }
      store(row + c, sum);
    }
    // An infinite feature has made NaN of the zeros that pad each head.
    const int last = in_.channels % W;
    for (Index c = layout_.head - W; last && c < layout_.size; c += layout_.head) {
      store(row + c, where(first_lanes<T>(last), load(row + c)));
    }
    return row;
  }

  const Index entries_;
  std::int32_t last_columns_[W];
  const Rows<T> edges_;
  const Scratch<T> projected_, slopes_;
  Hash<T> hash_keys_;
};

// Runs Kernel<T, score> over a pattern.
template <template <class, Score> class Kernel, class Args>
void sweep_attention(const Args& a, const Csr& csr, int threads, Array total = {}) {
  with_wide(a.in.x_src, [&](auto zero) {
    using T = decltype(zero);
    const Layout<T> layout(a.in.heads, a.in.channels);
    if (!a.in.att.data) {
      sweep_sparse<T, Kernel<T, Score::gat>>(a, csr, layout, threads, total);
    } else if (!a.in.edge_attr.data) {
      sweep_sparse<T, Kernel<T, Score::gatv2>>(a, csr, layout, threads, total);
    } else {
      sweep_sparse<T, Kernel<T, Score::gatv2_with_edges>>(a, csr, layout, threads, total);
    }
  });
}

}  // namespace nasc::NASC_ISA
