// What the passes of dot attention share. Each is made of two steps on a row's entries: products
// of the row's own vector with its neighbours', and weighted sums of neighbours. They go a tile at
// a time. What they know of a tile is a vector for each head, with one edge a lane.
#pragma once

#include "../dot_attention.h"
#include "tile.h"

namespace nasc::NASC_ISA {

// Up to N entries of one row.
template <int N>
struct Entries {
  Index first;
  int count;
  const std::int32_t *col, *next_col;  // The second is N valid columns, a tile from now.
  const Index *ids, *next_ids;
  const Index*
      later_ids;  // Further on, for numbers that are used too soon to hide a wait for memory.
};

template <class T>
class Tiles {
 public:
  static constexpr int W = kLanes<T>;

  explicit Tiles(const Csr& csr) : csr_(csr), entries_(csr.rowptr[csr.rows]) {}

  // The most tiles in one row or piece.
  Index most() const { return smaller(entries_, kHubEntries) / W + 1; }

  // Calls `visit(entries, number)` for each tile of a run.
  template <class Visit>
  NASC_INLINE void for_each(Index begin, Index end, Visit visit) const {
    Index number = 0;
    for (; end - begin > W / 2; begin += W) visit(at<W>(begin, end), number++);
    if (begin >= end) return;
    if (W >= 8 && end - begin <= W / 4) {
      visit(at<(W >= 8 ? W / 4 : W / 2)>(begin, end), number);
    } else {
      visit(at<W / 2>(begin, end), number);
    }
  }

 private:
  static constexpr std::int32_t kFirstColumn[W] = {};
  static constexpr Index kFirstId[W] = {};

  template <int N>
  NASC_INLINE Entries<N> at(Index first, Index end) const {
    const auto ids = [&](Index ahead) NASC_LAMBDA {
      return csr_.ids && first + ahead + W <= entries_ ? csr_.ids + first + ahead : kFirstId;
    };
    const std::int32_t* col = csr_.col + first;
    return {first,
            int(smaller<Index>(N, end - first)),
            col,
            first + 2 * W <= entries_ ? col + W : kFirstColumn,
            csr_.ids ? csr_.ids + first : nullptr,
            ids(W),
            ids(32)};
  }

  const Csr csr_;
  const Index entries_;
};

// A matrix with a row for each edge, whose columns are read and written as a tile's vectors.
template <class T>
class EdgeColumns {
 public:
  EdgeColumns(const Array& array, Index width)
      : data_(static_cast<T*>(array.data)), width_(width), spare_(data_ ? 2 * width : 0) {}

  explicit operator bool() const { return data_; }

  // The spare lanes get zeros.
  template <bool kById, int N>
  NASC_INLINE void read(const Entries<N>& tile, T* lanes) const {
    T* row[W];
    point<kById>(tile, spare_.get(), row);
    Index c = 0;
    for (; kInFours && c + 4 <= width_; c += 4, lanes += 4 * W) {
      Vec<T> first, second, third, fourth;
      load_fours<T>(row, c, first, second, third, fourth);
      store(lanes, first), store(lanes + W, second);
      store(lanes + 2 * W, third), store(lanes + 3 * W, fourth);
    }
    for (; c < width_; ++c, lanes += W) {
      Vec<T> column{};
      NASC_UNROLL
      for (int i = 0; i < N; ++i) column[i] = row[i][c];
      store(lanes, column);
    }
  }

  template <bool kById, int N>
  NASC_INLINE void write(const Entries<N>& tile, const T* lanes) const {
    T* row[W];
    point<kById>(tile, spare_.get() + width_, row);
    Index c = 0;
    if constexpr (kInFours) {
      for (; c + 4 <= width_; c += 4, lanes += 4 * W) {
        NASC_UNROLL
        for (int i = 0; i < N; i += 4) store_transposed(row + i, c, lanes + i);
      }
    }
    for (; c < width_; ++c, lanes += W) {
      NASC_UNROLL
      for (int i = 0; i < N; ++i) row[i][c] = lanes[i];
    }
  }

  // Asks memory for the rows that a later tile reads or writes by id.
  template <int N>
  NASC_INLINE void request(const Entries<N>& tile) const {
    NASC_UNROLL
    for (int i = 0; i < N; ++i) __builtin_prefetch(data_ + tile.later_ids[i] * width_);
    for (Index c = 64 / sizeof(T); c < width_; c += 64 / sizeof(T)) {
      for (int i = 0; i < N; ++i) __builtin_prefetch(data_ + tile.later_ids[i] * width_ + c);
    }
    asm volatile("");  // As in `prefetch_bytes`.
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr bool kInFours = sizeof(T) == sizeof(float);

  template <bool kById, int N>
  NASC_INLINE void point(const Entries<N>& tile, T* spare, T** row) const {
    NASC_UNROLL
    for (int i = 0; i < W; ++i) {
      const bool exists = i < N && i < tile.count;
      row[i] = exists ? data_ + (kById ? tile.ids[i] : tile.first + i) * width_ : spare;
    }
  }

  static NASC_INLINE void store_transposed(float* const* row, Index c, const float* lanes) {
    using Four = Lanes<float, 4>::Type;
    using AnyFour = Unaligned<float, 4>::Type;
    Four v[4];
    NASC_UNROLL
    for (int k = 0; k < 4; ++k) v[k] = *(const AnyFour*)(lanes + k * W);
    const Four low = NASC_SHUFFLE(v[0], v[1], 0, 4, 1, 5),
               high = NASC_SHUFFLE(v[0], v[1], 2, 6, 3, 7);
    const Four next_low = NASC_SHUFFLE(v[2], v[3], 0, 4, 1, 5);
    const Four next_high = NASC_SHUFFLE(v[2], v[3], 2, 6, 3, 7);
    *(AnyFour*)(row[0] + c) = NASC_SHUFFLE(low, next_low, 0, 1, 4, 5);
    *(AnyFour*)(row[1] + c) = NASC_SHUFFLE(low, next_low, 2, 3, 6, 7);
    *(AnyFour*)(row[2] + c) = NASC_SHUFFLE(high, next_high, 0, 1, 4, 5);
    *(AnyFour*)(row[3] + c) = NASC_SHUFFLE(high, next_high, 2, 3, 6, 7);
  }

  T* const data_;
  const Index width_;
  const Scratch<T> spare_;  // A row of zeros, and one that is written and never read.
};

// How a side's rows are laid out. Heads of half a vector go in pairs, and so need no padding.
template <class T>
struct Shape {
  Shape(const DotSide& side, Index heads)
      : is_paired(kLanes<T> == 8 && sizeof(T) == 4 && side.channels == 4 && heads % 2 == 0),
        wide(heads >> is_paired, side.channels << is_paired),
        narrow(heads, side.narrow) {}

  Index size() const { return wide.size + narrow.size; }

  const bool is_paired;
  const Layout<T> wide, narrow;
};

// The keys or the values of a row's neighbours, with their edge operand.
template <class T>
class Side : public Shape<T> {
 public:
  using Shape<T>::is_paired, Shape<T>::wide, Shape<T>::narrow;

  Side(const DotSide& side, Index heads)
      : Shape<T>(side, heads),
        nodes_(side.nodes, wide),
        features_(side.narrow ? side.edge : Array{}, Layout<T>(side.narrow)),
        terms_(side.narrow ? Array{} : side.edge, wide),
        with_terms_(terms_ ? W * wide.size : 0) {}

  // Each head's products with `own` and, for a narrow operand, with `own_narrow`.
  template <int N>
  NASC_INLINE void dots(const Entries<N>& tile, const T* own, const T* own_narrow, T* lanes) {
    fetch(tile);
    by_head_size([&](auto size) { wide_dots<N, decltype(size)::value>(own, lanes); });
    if (narrow.size) add_narrow_dots<N>(own_narrow, lanes);
  }

  // Adds the neighbours, weighted by head, to the `size()` numbers of `sums`. With `kCancels` each
  // product is rounded, so that opposite factors of one row leave exactly nothing.
  template <bool kCancels = false, int N>
  NASC_INLINE void add(const Entries<N>& tile, const T* lanes, T* sums) {
    fetch(tile);
    by_head_size([&](auto size) { add_wide<kCancels, N, decltype(size)::value>(lanes, sums); });
    if (narrow.size) add_narrow<kCancels, N>(lanes, sums + wide.size);
  }

  // The factor of edge i for the vectors of (paired) head h.
  NASC_INLINE Vec<T> factor(const T* lanes, Index h, int i) const {
    if constexpr (kCanPair) {
      if (is_paired) return halves(lanes + 2 * h * W + i);
    }
    return splat(lanes[h * W + i]);
  }

 private:
  static constexpr int W = kLanes<T>;
  static constexpr bool kCanPair = W == 8 && sizeof(T) == 4;

  template <int N>
  void fetch(const Entries<N>& tile) {
    nodes_.template fetch<N>(tile.col, tile.count, tile.next_col);
    if (narrow.size) features_.template fetch<N>(tile.ids, tile.count, tile.next_ids);
    if (terms_) add_terms(tile.ids, tile.count, tile.next_ids);
  }

  NASC_RARE void add_terms(const Index* ids, int count, const Index* next_ids) {
    const Index size = wide.size;
    for (int i = 0; i < count; ++i) {
      terms_.prefetch(next_ids[i]);
      const T *node = nodes_.at[i], *term = terms_.read(ids[i]);
      T* sum = with_terms_.get() + i * size;
      for (Index c = 0; c < size; c += W) store(sum + c, load(node + c) + load(term + c));
      nodes_.at[i] = sum;
    }
  }

  // A head of one vector or less is not worth a loop of its own.
  enum HeadSize { kHalf, kOne, kMore };

  template <class Use>
  NASC_INLINE void by_head_size(Use use) const {
    if constexpr (kCanPair) {
      if (is_paired) return use(Count<kHalf>{});
    }
    wide.head == W ? use(Count<kOne>{}) : use(Count<kMore>{});
  }

  // Beside vector c, asks memory for that vector's share of the next tile's rows.
  template <int N>
  static NASC_INLINE void request(const Neighbours<T>& rows, Index c) {
    if constexpr (kVectorBytes == 64) return rows.template request<0, N>(c);
    c& W ? rows.template request<N / 2, N>(c) : rows.template request<0, N / 2>(c);
  }

  template <int N, int kSize>
  NASC_RARE void wide_dots(const T* own, T* lanes) const {
    const Index size = wide.size, head = kSize == kMore ? wide.head : W;
    const auto& at = nodes_.at;
    for (Index c = 0; c < size; lanes += kSize == kHalf ? 2 * W : W) {
      const Index end = c + head;
      Vec<T> sum[W] = {};
      do {
        request<N>(nodes_, c);
        NASC_UNROLL
        for (int i = 0; i < N; ++i) sum[i] = fma(load(own + c), load(at[i] + c), sum[i]);
      } while ((c += W) < end);
      if constexpr (kSize == kHalf) {
        const Vec<T> first = pair_sums(pair_sums(sum[0], sum[1]), pair_sums(sum[2], sum[3]));
        const Vec<T> last = pair_sums(pair_sums(sum[4], sum[5]), pair_sums(sum[6], sum[7]));
        store(lanes, NASC_SHUFFLE(first, last, 0, 1, 2, 3, 8, 9, 10, 11));
        store(lanes + W, NASC_SHUFFLE(first, last, 4, 5, 6, 7, 12, 13, 14, 15));
      } else {
        store(lanes, sum_each<N>(sum));
      }
    }
    if (size & W) request<N>(nodes_, size);
  }

  template <bool kCancels>
  static NASC_INLINE Vec<T> add_product(Vec<T> factor, Vec<T> row, Vec<T> sum) {
    return kCancels ? factor * row + sum : fma(factor, row, sum);
  }

  template <bool kCancels, int N, int kSize>
  NASC_RARE void add_wide(const T* lanes, T* sums) const {
    const Index size = wide.size, head = kSize == kMore ? wide.head : W;
    const auto& at = nodes_.at;
    for (Index c = 0; c < size; lanes += kSize == kHalf ? 2 * W : W) {
      const Index end = c + head;
      Vec<T> factor[N];
      NASC_UNROLL
      for (int i = 0; i < N; ++i) {
        if constexpr (kSize == kHalf) factor[i] = halves(lanes + i);
        if constexpr (kSize != kHalf) factor[i] = splat(lanes[i]);
      }
      do {
        request<N>(nodes_, c);
        Vec<T> sum[2] = {};  // Two chains. The tile is summed on its own, for accuracy.
        NASC_UNROLL
        for (int i = 0; i < N; ++i) {
          const Vec<T> row = load(at[i] + c);
          sum[i % 2] = i < 2 ? factor[i] * row : add_product<kCancels>(factor[i], row, sum[i % 2]);
        }
        store(sums + c, load(sums + c) + (sum[0] + sum[1]));
      } while ((c += W) < end);
    }
    if (size & W) request<N>(nodes_, size);
  }

  // Each head asks memory for its share of the next tile's rows.
  template <int N>
  NASC_RARE void add_narrow_dots(const T* own, T* lanes) const {
    const Index heads = narrow.heads, head = narrow.head, share = padded<T>((head - 1) / heads + 1);
    const auto& at = features_.at;
    for (Index h = 0, requested = 0; h < heads; ++h, own += head, lanes += W) {
      for (const Index end = smaller(requested + share, head); requested < end; requested += W) {
        request<N>(features_, requested);
      }
      Vec<T> sum[N] = {};
      for (Index c = 0; c < head; c += W) {
        NASC_UNROLL
        for (int i = 0; i < N; ++i) sum[i] = fma(load(own + c), load(at[i] + c), sum[i]);
      }
      store(lanes, load(lanes) + sum_each<N>(sum));
    }
    if (head & W) request<N>(features_, head);
  }

  template <bool kCancels, int N>
  NASC_RARE void add_narrow(const T* lanes, T* sums) const {
    const Index heads = narrow.heads, head = narrow.head;
    const auto add_heads = [&](auto count, Index h) NASC_LAMBDA {
      constexpr int kHeads = decltype(count)::value;
      Index c = 0;
      for (; c + W < head; c += 2 * W)
        add_block<kCancels, N, kHeads, 2>(c, lanes + h * W, sums + h * head);
      if (c < head) add_block<kCancels, N, kHeads, 1>(c, lanes + h * W, sums + h * head);
    };
    Index h = 0;
    for (; h + 4 <= heads; h += 4) add_heads(Count<4>{}, h);
    for (; h < heads; ++h) add_heads(Count<1>{}, h);
  }

  // The sums of a few heads and vectors stay in registers, so that each load serves several.
  template <bool kCancels, int N, int kHeads, int kVectors>
  NASC_INLINE void add_block(Index c, const T* lanes, T* sums) const {
    const Index head = narrow.head;
    Vec<T> sum[kHeads * kVectors] = {};
    asm volatile("" : "+r"(lanes));  // Or the factors are loaded before the loop, and then spilled.
    NASC_UNROLL
    for (int i = 0; i < N; ++i) {
      NASC_UNROLL
      for (int k = 0; k < kHeads * kVectors; ++k) {
        const Vec<T> row = load(features_.at[i] + c + k % kVectors * W);
        sum[k] = add_product<kCancels>(splat(lanes[k / kVectors * W + i]), row, sum[k]);
        pin(sum[k]);
      }
    }
    NASC_UNROLL
    for (int k = 0; k < kHeads * kVectors; ++k) {
      T* to = sums + k / kVectors * head + c + k % kVectors * W;
      store(to, load(to) + sum[k]);
    }
  }

  static NASC_INLINE Vec<T> halves(const T* first) {
    const Vec<T> low = splat(first[0]), high = splat(first[W]);
    return NASC_SHUFFLE(low, high, 0, 1, 2, 3, 12, 13, 14, 15);
  }

  Neighbours<T> nodes_, features_;
  const Rows<T> terms_;
  const Scratch<T> with_terms_;
};

// A row as wide as an edge's work, by which the rows are shared out.
template <class T>
Layout<T> work_of(const DotAttention& in) {
  return {in.heads, in.key.channels + in.key.narrow + in.value.channels + in.value.narrow};
}

// Writes a row of results, if they are asked for.
template <class T>
NASC_INLINE void put(const Rows<T>& rows, Index row, const T* values, Index size) {
  if (!rows) return;
  T* to = rows.draft(row);
  for (Index c = 0; c < size; c += kLanes<T>) store(to + c, load(values + c));
  rows.commit(row);
}

}  // namespace nasc::NASC_ISA
