// out = left right + share addend in fp32, for a matrix of nodes and a small one of weights, or
// for the sum over nodes that is the weights' gradient. A thread owns runs of nodes. It copies
// both factors into scratch, `right` as panels two vectors wide, and keeps a tile of six rows of a
// panel's result in registers.
#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

constexpr int W = kLanes<float>, kRows = 6, kPanel = 2 * W;
constexpr Index kDepth = 128;  // The terms of a sum that a tile takes at once.

// The rows of a tile that exist, and the columns.
struct Extent {
  int rows, cols;
};

// Memory that the next block will use, requested a few lines a tile.
class Upcoming {
 public:
  Upcoming() = default;
  Upcoming(const float* from, Index count, Index tiles)
      : at_(from), end_(from + count), step_((count / tiles / kLine + 1) * kLine) {}

  NASC_INLINE void request() {
    for (const float* stop = at_ + smaller(step_, end_ - at_); at_ < stop; at_ += kLine) {
      __builtin_prefetch(at_, 0, 2);
    }
    at_ = smaller(at_, end_);
  }

 private:
  static constexpr Index kLine = 16;
  const float *at_ = nullptr, *end_ = nullptr;
  Index step_ = 0;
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
  if (size.rows == kRows && size.cols == kPanel) {
    NASC_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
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

// Rows `from` to `from + depth` of `right` as panels. Spare columns keep the scratch's zeros.
void pack(const ProductArgs& a, Index from, Index depth, float* panels) {
  const Matrix right = a.right;
  for (Index k = 0; k < depth; ++k) {
    const float* row = right.data + (from + k) * right.row_step;
    for (Index c = 0; c < a.cols; c += kPanel) {
      float* to = panels + c * kDepth + k * kPanel;
      if (c + kPanel <= a.cols && right.col_step == 1) {
        store(to, load(row + c)), store(to + W, load(row + c + W));
      } else {
        copy(to, row + c * right.col_step, smaller<Index>(kPanel, a.cols - c), right.col_step);
      }
    }
  }
}

Index count_of(Index total, Index each) { return (total + each - 1) / each; }

// The floats that `pack` fills.
Index packed_size(const ProductArgs& a) { return count_of(a.cols, kPanel) * kPanel * kDepth; }

NASC_INLINE Extent extent(Index rows, Index cols) {
  return {int(smaller<Index>(kRows, rows)), int(smaller<Index>(kPanel, cols))};
}

// The rows of `left` are nodes.
class ByRows {
 public:
  static constexpr Index kBlock = 6 * kRows;  // It stays in the first-level cache beside a panel.

  explicit ByRows(const ProductArgs& a)
      : a_(a), panels_(count_of(a.inner, kDepth) * packed_size(a)), left_(kBlock * kStride) {
    for (Index k = 0; k < a.inner; k += kDepth) pack(a, k, depth(k), panels(k));
  }

  void run(Index begin, Index end) {
    for (Index row = begin; row < end; row += kBlock) {
      const Index rows = smaller(kBlock, end - row), next = smaller(kBlock, end - row - rows);
      const Index tiles = count_of(a_.inner, kDepth) * count_of(a_.cols, kPanel) * kBlock / kRows;
      const bool streams = next > 0 && a_.left.row_step == a_.inner && a_.left.col_step == 1;
      next_left_ = {a_.left.data + streams * (row + rows) * a_.inner, streams * next * a_.inner,
                    tiles};
      next_out_ = {a_.out + (row + rows) * a_.cols, next * a_.cols, tiles};
      for (Index k = 0; k < a_.inner; k += kDepth) add_terms(row, rows, k);
    }
  }

 private:
  static constexpr Index kStride = kDepth + 16;  // Spreads a block's rows over the cache's sets.

  Index depth(Index k) const { return smaller(kDepth, a_.inner - k); }
  float* panels(Index k) const { return panels_.get() + k / kDepth * packed_size(a_); }

  void add_terms(Index row, Index rows, Index k) {
    const Matrix left = a_.left, addend = k ? Matrix{a_.out, a_.cols, 1} : a_.addend;
    for (Index r = 0; r < rows; ++r) {
      const float* from = left.data + (row + r) * left.row_step + k * left.col_step;
      copy(left_.get() + r * kStride, from, depth(k), left.col_step);
    }
    for (Index c = 0; c < a_.cols; c += kPanel) {
      for (Index r = 0; r < rows; r += kRows) {
        const float* add = addend.data ? addend.data + (row + r) * addend.row_step + c : nullptr;
        next_left_.request(), next_out_.request();
        tile<kStride, 1>(left_.get() + r * kStride, panels(k) + c * kDepth, depth(k),
                         extent(rows - r, a_.cols - c), add, addend.row_step, k ? 1 : a_.share,
                         a_.out + (row + r) * a_.cols + c, a_.cols);
      }
    }
  }

  const ProductArgs a_;
  const Scratch<float> panels_, left_;
  Upcoming next_left_, next_out_;
};

// The columns of `left`, and the rows of `right`, are nodes.
class OverNodes {
 public:
  explicit OverNodes(const ProductArgs& a)
      : a_(a), panels_(packed_size(a)), left_(kDepth * kSlice) {}

  void run(Index begin, Index end, float* out) const {
    const Matrix left = a_.left, right = a_.right;
    const Index tiles = count_of(a_.rows, kRows) * count_of(a_.cols, kPanel);
    const bool streams = left.col_step == a_.rows && left.row_step == 1 &&
                         right.row_step == a_.cols && right.col_step == 1;
    for (Index k = begin; k < end; k += kDepth) {
      const Index depth = smaller(kDepth, end - k), next = smaller(kDepth, end - k - depth);
      Upcoming next_left, next_right;
      if (streams) {
        next_left = {left.data + (k + depth) * a_.rows, next * a_.rows, tiles};
        next_right = {right.data + (k + depth) * a_.cols, next * a_.cols, tiles};
      }
      pack(a_, k, depth, panels_.get());
      for (Index row = 0; row < a_.rows; row += kSlice) {
        const Index rows = smaller(kSlice, a_.rows - row);
        for (Index i = 0; i < depth; ++i) {
          const float* from = left.data + row * left.row_step + (k + i) * left.col_step;
          copy(left_.get() + i * kSlice, from, rows, left.row_step);
        }
        for (Index c = 0; c < a_.cols; c += kPanel) {
          for (Index r = 0; r < rows; r += kRows) {
            float* to = out + (row + r) * a_.cols + c;
            next_left.request(), next_right.request();
            tile<1, kSlice>(left_.get() + r, panels_.get() + c * kDepth, depth,
                            extent(rows - r, a_.cols - c), k == begin ? nullptr : to, a_.cols, 1,
                            to, a_.cols);
          }
        }
      }
    }
  }

 private:
  static constexpr Index kSlice = 4 * kRows;  // Rows of `left` in scratch: whole vectors and tiles.

  const ProductArgs a_;
  const Scratch<float> panels_, left_;
};

}  // namespace

void product(const ProductArgs& a, int threads) {
  if (a.parts) {
    return share_out<float, OverNodes>(a, a.parts, 0, threads, [&](auto& kernel, Index i, float*) {
      kernel.run(a.inner * i / a.parts, a.inner * (i + 1) / a.parts, a.out + i * a.rows * a.cols);
    });
  }
  // A row's result does not depend on its task, so the tasks may follow the threads.
  const Index blocks = count_of(a.rows, ByRows::kBlock);
  const Index each = smaller<Index>(count_of(blocks, 8 * threads), 128) * ByRows::kBlock;
  share_out<float, ByRows>(a, count_of(a.rows, each), 0, threads,
                           [&](auto& kernel, Index i, float*) {
                             kernel.run(i * each, smaller(a.rows, (i + 1) * each));
                           });
}

}  // namespace nasc::NASC_ISA
