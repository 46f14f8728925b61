// out = left right + share addend, from the blocks of product.h. A thread owns runs of nodes.
#include "product.h"

#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

using namespace dense;

// The start of row `row`, if rows of `width` follow each other in memory.
const float* stream(Matrix m, Index row, Index width) {
  return m.row_step == width && m.col_step == 1 ? m.data + row * width : nullptr;
}

struct RowRuns {
  explicit RowRuns(const ProductArgs& a) : a(a), blocks(a.right, a.inner, a.cols) {}

  void run(Index begin, Index end) const {
    for (Index row = begin; row < end; row += ByRows::kBlock) {
      const Index rows = smaller(ByRows::kBlock, end - row), tiles = blocks.tiles(rows);
      const Index next = smaller(ByRows::kBlock, end - row - rows);
      Upcoming left(stream(a.left, row + rows, a.inner), next * a.inner, tiles);
      Upcoming out(a.out + (row + rows) * a.cols, next * a.cols, tiles);
      blocks.run(offset(a.left, row, 0), rows, offset(a.addend, row, 0), a.share,
                 a.out + row * a.cols, left, out);
    }
  }

  const ProductArgs a;
  const ByRows blocks;
};

struct NodeRuns {
  explicit NodeRuns(const ProductArgs& a) : a(a), blocks(a.rows, a.cols) {}

  void run(Index begin, Index end, float* out) const {
    const Matrix by_node{a.left.data, a.left.col_step, a.left.row_step};
    for (Index k = begin; k < end; k += kDepth) {
      const Index nodes = smaller(kDepth, end - k), next = smaller(kDepth, end - k - nodes);
      Upcoming left(stream(by_node, k + nodes, a.rows), next * a.rows, blocks.tiles());
      Upcoming right(stream(a.right, k + nodes, a.cols), next * a.cols, blocks.tiles());
      blocks.add(offset(a.left, 0, k), offset(a.right, k, 0), nodes, k == begin, out, left, right);
    }
  }

  const ProductArgs a;
  const OverNodes blocks;
};

}  // namespace

void product(const ProductArgs& a, int threads) {
  if (a.parts) {
    return share_out<float, NodeRuns>(a, a.parts, 0, threads, [&](auto& kernel, Index i, float*) {
      kernel.run(a.inner * i / a.parts, a.inner * (i + 1) / a.parts, a.out + i * a.rows * a.cols);
    });
  }
  // A row's result does not depend on its task, so the tasks may follow the threads.
  const Index blocks = count_of(a.rows, ByRows::kBlock);
  const Index each = smaller<Index>(count_of(blocks, 8 * threads), 128) * ByRows::kBlock;
  share_out<float, RowRuns>(a, count_of(a.rows, each), 0, threads,
                            [&](auto& kernel, Index i, float*) {
                              kernel.run(i * each, smaller(a.rows, (i + 1) * each));
                            });
}

}  // namespace nasc::NASC_ISA
