// Blocks of a product in fp32, for a matrix of nodes and a small one of weights, or for the sum
// over nodes that is the weights' gradient. Both factors are copied into scratch, `right` as panels
// two vectors wide, and a tile of six rows of a panel's result stays in registers.
#pragma once

#include "rows.h"

namespace nasc::NASC_ISA::dense {

constexpr int W = kLanes<float>, kRows = 6, kPanel = 2 * W;
constexpr Index kDepth = 128;  // The terms of a sum that a tile takes at once.

inline Index count_of(Index total, Index each) { return (total + each - 1) / each; }

NASC_INLINE Matrix offset(Matrix m, Index row, Index col) {
  return {m.data ? m.data + row * m.row_step + col * m.col_step : nullptr, m.row_step, m.col_step};
}

// The rows of a tile that exist, and the columns.
struct Extent {
  int rows, cols;
};

NASC_INLINE Extent extent(Index rows, Index cols) {
  return {int(smaller<Index>(kRows, rows)), int(smaller<Index>(kPanel, cols))};
}

// Memory that will be used soon, requested a few lines a tile. `from` may be null.
class Upcoming {
 public:
  Upcoming(const float* from, Index count, Index tiles)
      : at_(from), end_(from ? from + count : from), step_((count / tiles / kLine + 1) * kLine) {}

  NASC_INLINE void request() {
    const Index count = smaller(step_, end_ - at_);
    for (Index i = 0; i < count; i += kLine) __builtin_prefetch(at_ + i, 0, 2);
    at_ += count;
  }

 private:
  static constexpr Index kLine = 16;
  const float *at_, *const end_;
  const Index step_;
};

// to = left panel + share add. The steps through `left` are constants, which keeps the loop tight.
template <Index kRowStep, Index kTermStep>
NASC_RARE void tile(const float* left, const float* panel, Index depth, Extent size,
                    const float* add, Index add_step, float share, float* to, Index to_step) {
  Vec<float> sum[2 * kRows] = {};
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k, panel += kPanel, left += kTermStep) {
    const Vec<float> low = load(panel), high = load(panel + W);
    NASC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<float> factor = splat(left[r * kRowStep]);
      sum[2 * r] = fma(factor, low, sum[2 * r]), sum[2 * r + 1] = fma(factor, high, sum[2 * r + 1]);
    }
  }
  if (size.cols == kPanel) {
    NASC_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      if (i / 2 == size.rows) break;
      if (add) sum[i] = fma(splat(share), load(add + i / 2 * add_step + i % 2 * W), sum[i]);
      store(to + i / 2 * to_step + i % 2 * W, sum[i]);
    }
    return;
  }
  float values[kRows * kPanel];
  NASC_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) store(values + i * W, sum[i]);
  for (int r = 0; r < size.rows; ++r) {
    for (int c = 0; c < size.cols; ++c) {
      const float value = values[r * kPanel + c];
      to[r * to_step + c] = add ? share * add[r * add_step + c] + value : value;
    }
  }
}

NASC_INLINE void copy(float* to, const float* from, Index count, Index step) {
  Index i = 0;
  for (; step == 1 && i + W <= count; i += W) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = from[i * step];
}

// The floats that `pack` fills.
inline Index packed_size(Index cols) { return count_of(cols, kPanel) * kPanel * kDepth; }

// The first `depth` rows of `right` as panels. Spare columns keep the scratch's zeros.
inline void pack(Matrix right, Index depth, Index cols, float* panels) {
  const auto put = [&](Index k, Index c) NASC_LAMBDA {
    const float* from = offset(right, k, c).data;
    float* to = panels + c * kDepth + k * kPanel;
    if (c + kPanel <= cols && right.col_step == 1) {
      store(to, load(from)), store(to + W, load(from + W));
    } else {
      copy(to, from, smaller<Index>(kPanel, cols - c), right.col_step);
    }
  };
  // In the order of the memory that is read.
  for (Index k = 0; right.col_step == 1 && k < depth; ++k) {
    for (Index c = 0; c < cols; c += kPanel) put(k, c);
  }
  for (Index c = 0; right.col_step != 1 && c < cols; c += kPanel) {
    for (Index k = 0; k < depth; ++k) put(k, c);
  }
}

// Multiplies rows of nodes by `right`, which is [inner, cols]. With a null one it does nothing.
class ByRows {
 public:
  static constexpr Index kBlock = 6 * kRows;  // It stays in the first-level cache beside a panel.

  ByRows(Matrix right, Index inner, Index cols)
      : inner_(right.data ? inner : 0),
        cols_(cols),
        panels_(count_of(inner_, kDepth) * packed_size(cols)),
        left_(inner_ ? kBlock * kStride : 0) {
    for (Index k = 0; k < inner_; k += kDepth) pack(offset(right, k, 0), depth(k), cols, panels(k));
  }

  Index tiles(Index rows) const {
    return count_of(inner_, kDepth) * count_of(cols_, kPanel) * count_of(rows, kRows);
  }

  // out = left right + share addend. Each `Upcoming` of `ahead` makes its requests meanwhile.
  template <class... Ahead>
  void run(Matrix left, Index rows, Matrix addend, float share, float* out, Ahead&... ahead) const {
    for (Index row = 0; inner_ && row < rows; row += kBlock) {
      const Index count = smaller(kBlock, rows - row);
      float* const block = out + row * cols_;
      for (Index k = 0; k < inner_; k += kDepth) {
        for (Index r = 0; r < count; ++r) {
          copy(left_.get() + r * kStride, offset(left, row + r, k).data, depth(k), left.col_step);
        }
        const Matrix add = k ? Matrix{block, cols_, 1} : offset(addend, row, 0);
        for (Index c = 0; c < cols_; c += kPanel) {
          for (Index r = 0; r < count; r += kRows) {
            (ahead.request(), ...);
            tile<kStride, 1>(left_.get() + r * kStride, panels(k) + c * kDepth, depth(k),
                             extent(count - r, cols_ - c), offset(add, r, c).data, add.row_step,
                             k ? 1 : share, block + r * cols_ + c, cols_);
          }
        }
      }
    }
  }

 private:
  static constexpr Index kStride = kDepth + 16;  // Spreads a block's rows over the cache's sets.

  Index depth(Index k) const { return smaller(kDepth, inner_ - k); }
  float* panels(Index k) const { return panels_.get() + k / kDepth * packed_size(cols_); }

  const Index inner_, cols_;
  const Scratch<float> panels_, left_;
};

// Sums a [rows, cols] result over nodes, which are the columns of `left` and the rows of `right`.
class OverNodes {
 public:
  OverNodes(Index rows, Index cols)
      : rows_(rows), cols_(cols), panels_(packed_size(cols)), left_(kDepth * kSlice) {}

  Index tiles() const { return count_of(rows_, kRows) * count_of(cols_, kPanel); }

  // Adds up to `kDepth` nodes' terms to `out`, or sets it if they are the first.
  template <class... Ahead>
  void add(Matrix left, Matrix right, Index nodes, bool first, float* out, Ahead&... ahead) const {
    pack(right, nodes, cols_, panels_.get());
    for (Index row = 0; row < rows_; row += kSlice) {
      const Index count = smaller(kSlice, rows_ - row);
      for (Index k = 0; k < nodes; ++k) {
        copy(left_.get() + k * kSlice, offset(left, row, k).data, count, left.row_step);
      }
      for (Index c = 0; c < cols_; c += kPanel) {
        for (Index r = 0; r < count; r += kRows) {
          float* to = out + (row + r) * cols_ + c;
          (ahead.request(), ...);
          tile<1, kSlice>(left_.get() + r, panels_.get() + c * kDepth, nodes,
                          extent(count - r, cols_ - c), first ? nullptr : to, cols_, 1, to, cols_);
        }
      }
    }
  }

 private:
  // Rows of `left` in scratch: whole vectors and whole tiles.
  static constexpr Index kSlice = (W > 8 ? 8 : 4) * kRows;

  const Index rows_, cols_;
  const Scratch<float> panels_, left_;
};

}  // namespace nasc::NASC_ISA::dense
