// A whole NASC layer in fp32, for widths of whole vectors. A thread takes a block of rows through
// every step while the block is in its cache, and the products hide the waits for the next one.
#include "epilogue.h"
#include "gather.h"
#include "product.h"

namespace nasc::NASC_ISA {
namespace {

using namespace dense;

float* floats(const Array& array) { return static_cast<float*>(array.data); }

// Rows from `row` on of a contiguous matrix, or null for an absent one.
float* rows_from(const Array& array, Index row, Index width) {
  return array.data ? floats(array) + row * width : nullptr;
}

Matrix matrix_from(const Array& array, Index row, Index width) {
  return {rows_from(array, row, width), width, 1};
}

// The half of a gate a channel that is for x (0) or for h (1), or its transpose.
ByRows gate_half(const Array& gate, Index width, int half, bool transposed) {
  const float* start = gate.data ? floats(gate) + half * width : nullptr;
  return {transposed ? Matrix{start, 1, 2 * width} : Matrix{start, 2 * width, 1}, width, width};
}

// Gathered rows wait until they fill a block, or until the thread moves elsewhere or ends.
class Forward : public PropagateMix<float, float> {
 public:
  explicit Forward(const LayerArgs& a)
      : PropagateMix(a.gather),
        a_(a),
        weight_({floats(a.weight), 1, a.gather.width}, a.gather.width, a.epilogue.width),
        root_({floats(a.root_weight), 1, a.gather.width}, a.gather.width, a.epilogue.width),
        gate_x_(gate_half(a.channel_gate, a.gather.width, 0, true)),
        gate_h_(gate_half(a.channel_gate, a.gather.width, 1, true)),
        epilogue_(a.epilogue) {}

  ~Forward() { transform(); }

  static Index state_size(const LayerArgs& a) { return a.gather.width; }

  NASC_INLINE void finish(Index row, const float* h, float*) {
    PropagateMix::finish(row, h, nullptr);
    if (row != end_) transform(), begin_ = row;
    end_ = row + 1;
    if (end_ - begin_ == ByRows::kBlock) transform();
  }

 private:
  void transform() {
    const Index rows = end_ - begin_, in = a_.gather.width, width = a_.epilogue.width;
    if (rows == 0) return;
    float* y = rows_from(a_.epilogue.y, begin_, width);
    const Index next = smaller(rows, a_.gather.csr.rows - end_);
    Upcoming next_y(y + rows * width, next * width, weight_.tiles(rows));
    weight_.run(matrix_from(a_.gather.h, begin_, in), rows, {}, 0, y, next_y);
    root_.run(matrix_from(a_.gather.x_dst, begin_, in), rows, {y, width, 1}, 1, y);
    if (a_.channel_gate.data) {
      float* logits = rows_from(a_.epilogue.mix.logits, begin_, in);
      Upcoming next_logits(logits + rows * in, next * in, gate_x_.tiles(rows));
      gate_x_.run(matrix_from(a_.gather.x_dst, begin_, in), rows, {}, 0, logits, next_logits);
      gate_h_.run(matrix_from(a_.gather.h, begin_, in), rows, {logits, in, 1}, 1, logits);
    }
    for (; begin_ < end_; ++begin_) epilogue_.row(begin_, nullptr);
  }

  const LayerArgs a_;
  const ByRows weight_, root_, gate_x_, gate_h_;
  const Epilogue<float> epilogue_;
  Index begin_ = 0, end_ = 0;
};

// A part's row of `sums` holds its terms of the wanted totals, in the order of `totals`.
class Backward {
 public:
  explicit Backward(const LayerBackwardArgs& a)
      : a_(a),
        in_(a.gate.width),
        out_(a.epilogue.width),
        weight_({a.gate.to_h.data ? floats(a.weight) : nullptr, in_, 1}, out_, in_),
        root_({a.gate.to_h.data ? floats(a.root_weight) : nullptr, in_, 1}, out_, in_),
        gate_x_(gate_half(a.channel_gate, in_, 0, false)),
        gate_h_(gate_half(a.channel_gate, in_, 1, false)),
        over_nodes_(out_, in_),
        to_logits_(a.channel_gate.data ? kBlock * in_ : 0),
        grad_y_(a.epilogue.bits.data ? kBlock * out_ : 0),
        block_sums_(out_ + 2 * in_),
        mask_(a.epilogue),
        gate_(a.gate) {}

  void run(Index begin, Index end, float* sums) const {
    const Index size = a_.totals.bias.size + a_.totals.gate.size;
    float* after_weights =
        sums + a_.totals.weight.size + a_.totals.root_weight.size + a_.totals.channel_gate.size;
    clear(after_weights, size);
    for (Index row = begin; row < end; row += kBlock) {
      const Index rows = smaller(kBlock, end - row);
      clear(block_sums_.get(), size);
      block(row, rows, smaller(kBlock, end - row - rows), row == begin, sums);
      add_to(after_weights, block_sums_.get(), size);
    }
  }

 private:
  static constexpr Index kBlock = 3 * ByRows::kBlock;
  static_assert(kBlock <= kDepth);

  // `next` is the number of rows in the block that follows.
  void block(Index row, Index rows, Index next, bool first, float* sums) const {
    const LayerTotals& totals = a_.totals;
    const GateBackwardArgs& g = a_.gate;
    const Matrix grad = matrix_from(g.grad_skip, row, out_), grad_y = masked(grad, row, rows);
    const Matrix x = matrix_from(g.mix.x, row, in_), h = matrix_from(g.mix.h, row, in_);
    float *to_h = rows_from(g.to_h, row, in_), *to_x = rows_from(g.to_x, row, in_);
    float *of_bias = block_sums_.get(), *of_gate = of_bias + totals.bias.size;
    for (Index r = 0; totals.bias.data && r < rows; ++r) {
      add_to(of_bias, grad_y.data + r * out_, out_);
    }

    const Index tiles = over_nodes_.tiles();
    const bool uses_x = g.gate.data || a_.channel_gate.data || a_.root_weight.data;
    Upcoming own_x(uses_x ? x.data : nullptr, rows * in_, tiles), own_to_h(to_h, rows * in_, tiles);
    const Matrix transposed{grad_y.data, 1, out_};
    if (totals.weight.data) over_nodes_.add(transposed, h, rows, first, sums, own_x, own_to_h);
    if (totals.root_weight.data) {
      over_nodes_.add(transposed, x, rows, first, sums + totals.weight.size);
    }
    if (!to_h) return;

    Upcoming own_to_x(uses_x ? to_x : nullptr, rows * in_, weight_.tiles(rows));
    Upcoming next_grad(grad.data + rows * out_, next * out_, weight_.tiles(rows));
    Upcoming next_h(h.data + rows * in_, next * in_, weight_.tiles(rows));
    const auto skipped = [&](double share) { return share ? grad : Matrix{}; };
    weight_.run(grad_y, rows, skipped(g.mix.b), g.mix.b, to_h, own_to_x, next_grad, next_h);
    if (a_.channel_gate.data) {
      const Matrix to_logits{to_logits_.get(), in_, 1}, by_channel{to_logits_.get(), 1, in_};
      for (Index r = 0; r < rows; ++r) gate_.by_channel(row + r, to_logits_.get() + r * in_);
      root_.run(grad_y, rows, {to_x, in_, 1}, 1, to_x);
      gate_x_.run(to_logits, rows, {to_x, in_, 1}, 1, to_x);
      gate_h_.run(to_logits, rows, {to_h, in_, 1}, 1, to_h);
      float* of_halves = sums + totals.weight.size + totals.root_weight.size;
      over_nodes_.add(by_channel, x, rows, first, of_halves);
      over_nodes_.add(by_channel, h, rows, first, of_halves + in_ * in_);
    } else if (g.gate.data) {
      for (Index r = row; r < row + rows; ++r) gate_.row(r, of_gate);
      root_.run(grad_y, rows, {to_x, in_, 1}, 1, to_x);
    } else {
      root_.run(grad_y, rows, skipped(g.mix.a), g.mix.a, to_x);
    }
  }

  Matrix masked(Matrix grad, Index row, Index rows) const {
    if (!a_.epilogue.bits.data) return grad;
    for (Index r = 0; r < rows; ++r) mask_.into(row + r, grad_y_.get() + r * out_);
    return {grad_y_.get(), out_, 1};
  }

  const LayerBackwardArgs a_;
  const Index in_, out_;
  const ByRows weight_, root_, gate_x_, gate_h_;
  const OverNodes over_nodes_;
  const Scratch<float> to_logits_;
  const Scratch<float> grad_y_, block_sums_;  // The second is for the bias and the gate.
  const EpilogueBackward<float> mask_;
  const GateBackward<float> gate_;
};

// Adds up the parts' rows in order, for a run of their columns.
struct Merge {
  static constexpr Index kRun = 2048;

  explicit Merge(const LayerBackwardArgs& a) : a(a) {}

  void run(Index begin, Index end) const {
    const Index size = a.sums.size / a.parts;
    float* first = floats(a.sums);
    for (Index part = 1; part < a.parts; ++part) {
      add_to(first + begin, first + part * size + begin, end - begin);
    }
    const Array totals[] = {a.totals.weight, a.totals.root_weight, a.totals.channel_gate,
                            a.totals.bias, a.totals.gate};
    Index start = 0;
    for (const Array& total : totals) {
      const Index from = larger(begin, start), to = smaller(end, start + total.size);
      if (from < to) copy(floats(total) + (from - start), first + from, to - from, 1);
      start += total.size;
    }
  }

  const LayerBackwardArgs& a;
};

}  // namespace

void layer(const LayerArgs& a, int threads) {
  sweep_sparse<float, Forward>(a, a.gather.csr, Layout<float>(a.gather.width), threads);
}

void layer_backward(const LayerBackwardArgs& a, int threads) {
  const Index rows = a.gate.grad_skip.size / a.epilogue.width, size = a.sums.size / a.parts;
  share_out<float, Backward>(a, a.parts, 0, threads, [&](auto& kernel, Index i, float*) {
    kernel.run(rows * i / a.parts, rows * (i + 1) / a.parts, floats(a.sums) + i * size);
  });
  share_out<float, Merge>(a, count_of(size, Merge::kRun), 0, threads,
                          [&](auto& kernel, Index i, float*) {
                            kernel.run(i * Merge::kRun, smaller(size, (i + 1) * Merge::kRun));
                          });
}

}  // namespace nasc::NASC_ISA
