// matrices[row] = sum of left[e] x right[e], and its two transposes: left[e] = matrices[row]
// right[e] and right[e] = left[e] matrices[row]. A thread owns whole rows, or pieces of a hub. The
// row's matrix stays in the cache, and a tile of the result in registers. Nothing is kept.
#include "../outer.h"

#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

constexpr int kTileRows = 4, kTileVectors = 2;
constexpr Index kRun = 32;  // Entries that are summed on their own, for accuracy.

// Calls `use(Count<N>, first)` for each run of N below `count`, and with 1 for each that is left.
template <int N, class Use>
NASC_INLINE void in_runs(Index count, Use use) {
  Index first = 0;
  for (; first + N <= count; first += N) use(Count<N>{}, first);
  for (; first < count; ++first) use(Count<1>{}, first);
}

// Row r of `to` gets, or gains, the sum over t of scalar(t, r) vector(t).
template <int R, class T, class Scalar, class Vector>
NASC_INLINE void multiply(Index terms, Scalar scalar, Vector vector, T* to, Index size, bool adds) {
  constexpr int W = kLanes<T>;
  in_runs<kTileVectors>(size / W, [&](auto vectors, Index first) NASC_LAMBDA {
    constexpr int V = decltype(vectors)::value;
    Vec<T> sum[R * V] = {};
    for (Index t = 0; t < terms; ++t) {
      const T* from = vector(t) + first * W;
      NASC_UNROLL
      for (int i = 0; i < R * V; ++i) {
        sum[i] = fma(splat(scalar(t, i / V)), load(from + i % V * W), sum[i]);
      }
    }
    NASC_UNROLL
    for (int i = 0; i < R * V; ++i) {
      T* place = to + i / V * size + (first + i % V) * W;
      store(place, adds ? load(place) + sum[i] : sum[i]);
    }
  });
}

template <class T>
class Operands {
 public:
  static Index state_size(const OuterArgs&) { return 0; }
  static T* place(Index, T* state) { return state; }
  void merge(T*, const T*) const {}
  void finish(Index, const T*, T*) const {}

 protected:
  Operands(const OuterArgs& a, Index slots)
      : layout_(a.height, a.width),
        matrices_(a.matrices, layout_),
        left_(a.left, Layout<T>(a.height), slots),
        right_(a.right, Layout<T>(a.width), slots),
        csr_(a.csr),
        last_(a.csr.rowptr[a.csr.rows] - 1),
        by_col_(a.by_col) {}

  NASC_INLINE const T* read_left(Index e, Index slot) const {
    left_.prefetch(csr_.ids[smaller(e + kAhead, last_)]);
    return left_.read(csr_.ids[e], slot);
  }

  NASC_INLINE const T* read_right(Index e, Index slot) const {
    right_.prefetch(right_row(smaller(e + kAhead, last_)));
    return right_.read(right_row(e), slot);
  }

  const Layout<T> layout_;
  const Rows<T> matrices_, left_, right_;
  const Csr csr_;

 private:
  static constexpr Index kAhead = 8;  // In entries.

  NASC_INLINE Index right_row(Index e) const { return by_col_ ? csr_.col[e] : csr_.ids[e]; }

  const Index last_;
  const bool by_col_;
};

template <class T>
class OuterSum : public Operands<T> {
 public:
  explicit OuterSum(const OuterArgs& a) : Operands<T>(a, kRun) {}

  static Index state_size(const OuterArgs& a) { return Layout<T>(a.height, a.width).size; }
  T* place(Index row, T*) const { return this->matrices_.draft(row); }

  void gather(Index, Index begin, Index end, T* sum) const {
    const Index size = this->layout_.head;
    Index from = begin;
    do {
      const Index count = smaller(kRun, end - from);
      const T *left[kRun], *right[kRun];
      for (Index t = 0; t < count; ++t) {
        left[t] = this->read_left(from + t, t), right[t] = this->read_right(from + t, t);
      }
      in_runs<kTileRows>(this->layout_.heads, [&](auto rows, Index first) NASC_LAMBDA {
        multiply<decltype(rows)::value>(
            count, [&](Index t, int r) NASC_LAMBDA { return left[t][first + r]; },
            [&](Index t) NASC_LAMBDA { return right[t]; }, sum + first * size, size, from > begin);
      });
    } while ((from += kRun) < end);
  }

  void merge(T* sum, const T* other) const { add_to(sum, other, this->layout_.size); }
  void finish(Index row, const T*, T*) const { this->matrices_.commit(row); }
};

// Each lane of a result is the sum across one of the matrix's rows.
template <class T>
class ProductLeft : public Operands<T> {
 public:
  explicit ProductLeft(const OuterArgs& a) : Operands<T>(a, 1) {}

  void gather(Index row, Index begin, Index end, T*) const {
    if (begin == end) return;
    const Index height = this->layout_.heads, size = this->layout_.head;
    const T* matrix = this->matrices_.read(row);
    for (Index e = begin; e < end; ++e) {
      const T* right = this->read_right(e, 0);
      T* to = this->left_.draft(this->csr_.ids[e]);
      Index first = 0;
      for (; first + W <= height; first += W) {
        store(to + first, dots(matrix + first * size, right, size, W));
      }
      if (first < height)
        store(to + first, dots(matrix + first * size, right, size, height - first));
      this->left_.commit(this->csr_.ids[e]);
    }
  }

 private:
  static constexpr int W = kLanes<T>;

  static NASC_INLINE Vec<T> dots(const T* rows, const T* right, Index size, Index count) {
    Vec<T> sum[W] = {};
    for (Index c = 0; c < size; c += W) {
      NASC_UNROLL
      for (int r = 0; r < W; ++r) {
        if (r < count) sum[r] = fma(load(rows + r * size + c), load(right + c), sum[r]);
      }
    }
    return sum_each<W>(sum);
  }
};

// A few edges share each load of the matrix.
template <class T>
class ProductRight : public Operands<T> {
 public:
  explicit ProductRight(const OuterArgs& a)
      : Operands<T>(a, kTileRows), results_(kTileRows * this->layout_.head) {}

  void gather(Index row, Index begin, Index end, T*) const {
    if (begin == end) return;
    const Index height = this->layout_.heads, size = this->layout_.head;
    const T* matrix = this->matrices_.read(row);
    in_runs<kTileRows>(end - begin, [&](auto rows, Index first) NASC_LAMBDA {
      constexpr int R = decltype(rows)::value;
      const T* left[R];
      for (int r = 0; r < R; ++r) left[r] = this->read_left(begin + first + r, r);
      for (Index from = 0; from < height; from += kRun) {
        multiply<R>(
            smaller(kRun, height - from),
            [&](Index t, int r) NASC_LAMBDA { return left[r][from + t]; },
            [&](Index t) NASC_LAMBDA { return matrix + (from + t) * size; }, results_.get(), size,
            from > 0);
      }
      for (int r = 0; r < R; ++r) {
        const Index id = this->csr_.ids[begin + first + r];
        __builtin_memcpy(this->right_.draft(id), results_.get() + r * size, size * sizeof(T));
        this->right_.commit(id);
      }
    });
  }

 private:
  const Scratch<T> results_;
};

template <template <class> class Kernel>
void run(const OuterArgs& a, int threads) {
  with_wide(a.matrices, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, Kernel<T>>(a, a.csr, Layout<T>(a.height, a.width), threads);
  });
}

}  // namespace

void outer_sum(const OuterArgs& a, int threads) { run<OuterSum>(a, threads); }

void product_left(const OuterArgs& a, int threads) { run<ProductLeft>(a, threads); }

void product_right(const OuterArgs& a, int threads) { run<ProductRight>(a, threads); }

}  // namespace nasc::NASC_ISA
