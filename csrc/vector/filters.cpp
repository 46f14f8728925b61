// Derivatives of the form  sum over entries, heads and channels of  own other filter weight,  where
// an entry's filter is its row of `basis`, or that times `matrix`. With t = sum over heads of
// own other weight:
//
//   d own = sum of other filter weight       d weight = own . other filter
//   d basis = t matrix^T, or t               d matrix = sum of basis^T t
//
// A thread owns runs of entries, and takes a block of them at a time, whatever their rows. So the
// three products are dense, on scratch that stays in the cache. A run's first row may have begun in
// an earlier run: its sum is kept apart and added in order, which also splits the hubs.
#include "../filters.h"

#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

constexpr Index kBlock = 24, kAhead = 4;
constexpr Index kTileRows = 12;  // A multiple of each tile's rows.

template <class T>
struct Strided {
  const T* data;
  Index row_step, term_step;
};

// kRows x kVectors of `left right` in registers. `right` and `to` have rows of `size`.
template <class T, int kRows, int kVectors>
NASC_RARE void tiles(Strided<T> left, Index rows, const T* right, Index depth, Index size,
                     bool adds, T* to) {
  constexpr int W = kLanes<T>;
  for (Index row = 0; row < rows; row += kRows, to += kRows * size) {
    Vec<T> sum[kRows * kVectors] = {};
    const T *factors = left.data + row * left.row_step, *terms = right;
    for (Index k = 0; k < depth; ++k, factors += left.term_step, terms += size) {
      Vec<T> term[kVectors];
      NASC_UNROLL
      for (int v = 0; v < kVectors; ++v) term[v] = load(terms + v * W);
      NASC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec<T> factor = splat(factors[r * left.row_step]);
        NASC_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sum[r * kVectors + v] = fma(factor, term[v], sum[r * kVectors + v]);
        }
      }
    }
    NASC_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      T* const at = to + i / kVectors * size + i % kVectors * W;
      store(at, adds ? load(at) + sum[i] : sum[i]);
    }
  }
}

// Sets `to` to `left right`, or adds that. Both `left` and `to` have room for whole tiles.
template <class T>
void multiply(Strided<T> left, Index rows, const T* right, Index depth, Index size, bool adds,
              T* to) {
  constexpr int W = kLanes<T>;
  if (size == W) return tiles<T, 6, 1>(left, rows, right, depth, size, adds, to);
  Index c = size / W % 2 ? 3 * W : 0;
  if (c) tiles<T, 4, 3>(left, rows, right, depth, size, adds, to);
  for (; c < size; c += 2 * W) tiles<T, 6, 2>(left, rows, right + c, depth, size, adds, to + c);
}

template <class T>
NASC_INLINE void copy(T* to, const T* from, Index count) {
  constexpr int W = kLanes<T>;
  if (count < W) {
    for (Index i = 0; i < count; ++i) to[i] = from[i];
    return;
  }
  for (Index i = 0; i + W < count; i += W) store(to + i, load(from + i));
  store(to + count - W, load(from + count - W));
}

// The row that holds a run's first entry.
Index first_row(const Csr& csr, Index entry) {
  Index low = 0, high = csr.rows;
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    (csr.rowptr[middle] <= entry ? low : high) = middle;
  }
  return low;
}

Index first_entry(const FilterArgs& a, Index part) {
  return a.csr.rowptr[a.csr.rows] * part / a.parts;
}

template <class T>
class Pass {
 public:
  explicit Pass(const FilterArgs& a)
      : a_(a),
        size_(padded<T>(a.channels)),
        rank_size_(padded<T>((a.rank + kTileRows - 1) / kTileRows * kTileRows)),
        own_(a.own, Layout<T>(a.own_heads, a.channels)),
        other_(a.other, Layout<T>(a.other_heads, a.channels)),
        whole_(a.rank ? Array{} : a.basis, Layout<T>(a.channels)),
        to_whole_(a.rank ? Array{} : a.to_basis, Layout<T>(a.channels)),
        matrix_(a.matrix, Layout<T>(a.channels)),
        transposed_(a.to_basis.data ? size_ * padded<T>(a.rank) : 0),
        basis_(kBlock * rank_size_),
        to_basis_(kBlock * rank_size_),
        filters_(a.rank ? kBlock * size_ : 0),
        to_filters_(a.rank ? kBlock * size_ : 0),
        to_matrix_(a.to_matrix.data ? rank_size_ * size_ : 0),
        to_own_(a.own_heads * size_) {
    for (Index k = 0; a.to_basis.data && k < a.rank; ++k) {
      for (Index c = 0; c < size_; ++c) {
        transposed_.get()[c * padded<T>(a.rank) + k] = matrix_.data[k * size_ + c];
      }
    }
  }

  // `first` takes the sum of the run's first row.
  void run(Index part, T* first) {
    const Index begin = first_entry(a_, part), end = first_entry(a_, part + 1);
    const bool has_t = a_.to_basis.data || a_.to_matrix.data;
    const auto combine = choose(a_.to_own.data, has_t, a_.to_weight.data);
    sum_to_ = first;
    enter(first_row(a_.csr, begin));
    for (Index at = begin; at < end; at += kBlock) {
      const Index count = smaller(kBlock, end - at);
      if (a_.rank && a_.basis.data) expand(at, count, end);
      (this->*combine)(at, count, end);
      if (a_.rank && has_t) contract(at, count, at > begin);
    }
    leave();
    for (Index k = 0; a_.to_matrix.data && k < a_.rank; ++k) {
      T* const sums = static_cast<T*>(a_.to_matrix.data) + (part * a_.rank + k) * a_.channels;
      copy(sums, to_matrix_.get() + k * size_, a_.channels);
    }
  }

 private:
  static constexpr int W = kLanes<T>;
  using Combine = void (Pass::*)(Index, Index, Index);

  static Combine choose(bool own, bool t, bool weight) {
    constexpr Combine all[] = {&Pass::combine<0, 0, 1>, &Pass::combine<0, 1, 0>,
                               &Pass::combine<0, 1, 1>, &Pass::combine<1, 0, 0>,
                               &Pass::combine<1, 0, 1>, &Pass::combine<1, 1, 0>,
                               &Pass::combine<1, 1, 1>};
    return all[4 * own + 2 * t + weight - 1];
  }

  void enter(Index row) {
    row_ = row;
    own_row_ = own_ ? own_.read(row) : nullptr;
  }

  void leave() {
    if (!a_.to_own.data) return;
    T* to = sum_to_ ? sum_to_ : static_cast<T*>(a_.to_own.data) + row_ * a_.own_heads * a_.channels;
    for (Index h = 0; h < a_.own_heads; ++h) {
      copy(to + h * a_.channels, to_own_.get() + h * size_, a_.channels);
    }
    clear(to_own_.get(), a_.own_heads * size_);
    sum_to_ = nullptr;
  }

  // The block's rows of the basis, and its filters if they are read.
  void expand(Index at, Index count, Index end) {
    const T* const basis = static_cast<const T*>(a_.basis.data);
    for (Index e = 0; e < count; ++e) {
      const Index next = a_.csr.ids[smaller(at + e + kBlock, end - 1)];
      prefetch_bytes(basis + next * a_.rank, a_.rank * sizeof(T));
      copy(basis_.get() + e * rank_size_, basis + a_.csr.ids[at + e] * a_.rank, a_.rank);
    }
    if (a_.to_own.data || a_.to_weight.data) {
      multiply<T>({basis_.get(), rank_size_, 1}, count, matrix_.data, a_.rank, size_, false,
                  filters_.get());
    }
  }

  template <bool kOwn, bool kT, bool kWeight>
  void combine(Index at, Index count, Index end) {
    const Index size = size_, heads = a_.heads;
    const Index own_step = a_.own_heads > 1 ? size : 0, other_step = a_.other_heads > 1 ? size : 0;
    const T* const weights = static_cast<const T*>(a_.weight.data);
    for (Index e = 0; e < count; ++e) {
      if (a_.csr.rowptr[row_ + 1] <= at + e) {
        leave();
        Index row = row_ + 1;
        while (a_.csr.rowptr[row + 1] <= at + e) ++row;
        enter(row);
      }
      const Index id = a_.csr.ids[at + e], next = smaller(at + e + kAhead, end - 1);
      other_.prefetch(a_.csr.col[next]);
      if (whole_) whole_.prefetch(a_.csr.ids[next]);
      if (weights) __builtin_prefetch(weights + a_.csr.ids[next] * heads);
      const T* const other = other_.read(a_.csr.col[at + e]);
      const T* const filter = whole_ ? whole_.read(id) : filters_.get() + e * size;
      T* const t = to_whole_ ? to_whole_.draft(id) : to_filters_.get() + e * size;
      for (Index h = 0; h < heads; ++h) {
        const Vec<T> weight = splat(weights ? weights[id * heads + h] : T(1));
        const T *const x = other + h * other_step, *const own =
                                                       own_row_ + (kT || kWeight) * h * own_step;
        T* const sum = to_own_.get() + h * own_step;
        Vec<T> dot{};
        for (Index c = 0; c < size; c += W) {
          const Vec<T> value = load(x + c);
          if (kOwn) store(sum + c, fma(value, load(filter + c) * weight, load(sum + c)));
          if constexpr (kT || kWeight) {
            const Vec<T> ends = value * load(own + c);
            if (kWeight) dot = fma(ends, load(filter + c), dot);
            if (kT) store(t + c, h ? fma(ends, weight, load(t + c)) : ends * weight);
          }
        }
        if (kWeight) static_cast<T*>(a_.to_weight.data)[id * heads + h] = lane_sum(dot)[0];
      }
      if (to_whole_) to_whole_.commit(id);
    }
  }

  void contract(Index at, Index count, bool adds) {
    if (a_.to_matrix.data) {
      multiply<T>({basis_.get(), 1, rank_size_}, a_.rank, to_filters_.get(), count, size_, adds,
                  to_matrix_.get());
    }
    if (!a_.to_basis.data) return;
    const Index step = padded<T>(a_.rank);
    multiply<T>({to_filters_.get(), size_, 1}, count, transposed_.get(), a_.channels, step, false,
                to_basis_.get());
    for (Index e = 0; e < count; ++e) {
      T* const to = static_cast<T*>(a_.to_basis.data) + a_.csr.ids[at + e] * a_.rank;
      copy(to, to_basis_.get() + e * step, a_.rank);
    }
  }

  const FilterArgs a_;
  const Index size_, rank_size_;
  const Rows<T> own_, other_, whole_, to_whole_;
  const Table<T> matrix_;
  const Scratch<T> transposed_, basis_, to_basis_, filters_, to_filters_, to_matrix_, to_own_;
  Index row_ = 0;
  const T* own_row_ = nullptr;
  T* sum_to_ = nullptr;
};

}  // namespace

void filter_pass(const FilterArgs& a, int threads) {
  with_wide(a.other, [&](auto zero) {
    using T = decltype(zero);
    const Index width = a.to_own.data ? a.own_heads * a.channels : 0;
    const Scratch<T> firsts(a.parts * width);
    share_out<T, Pass<T>>(a, a.parts, 0, threads, [&](Pass<T>& pass, Index part, T*) {
      pass.run(part, firsts.get() + part * width);
    });
    for (Index part = 0; width && part < a.parts; ++part) {
      T* const to = static_cast<T*>(a.to_own.data) + first_row(a.csr, first_entry(a, part)) * width;
      for (Index c = 0; c < width; ++c) to[c] += firsts.get()[part * width + c];
    }
  });
}

}  // namespace nasc::NASC_ISA
