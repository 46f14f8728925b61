// The kernels' arguments. nasc_kernels/backends/interface.py says what each one means.
// This header is shared by every instruction set, so it holds no code.
#pragma once

#include <cstdint>

namespace nasc {

using Index = std::int64_t;

enum class Dtype : int { f32, f64, bf16, f16 };

// A contiguous tensor; `data` is null for an absent one.
struct Array {
  void* data;
  Dtype dtype;
  Index size;
};

struct Csr {
  const Index* rowptr;
  const std::int32_t* col;
  const Index* ids;
  Index rows;
};

struct Dropout {
  bool on;
  std::uint64_t seed;
  std::uint32_t threshold;
  double scale;
};

struct Mix {
  Array x, h, logits;
  double a, b;
};

struct PropagateArgs {
  Csr csr;
  Array values, x;
  Index width;
  double scale;
  Array bias, addend;
  double addend_scale;
  Array out;
  Array panel;  // Scratch [rows of x, 32]. With it, fp32 is propagated 32 channels at a time.
};

struct PropagateMixArgs {
  Csr csr;
  Array values, x;
  Index width;
  Array x_dst, gate;
  double a, b;
  Array h, skip, logits;
  bool has_h;  // If so, `h` is read and not computed, and the pattern must be empty.
};

// out = scale A^T x in fp32, from A's own pattern and on one thread.
struct ScatterArgs {
  Csr csr;
  Array values, x;
  Index width;
  double scale;
  Array out;
};

struct EdgeDotArgs {
  Csr csr;
  Array by_row, by_col;
  Index width;
  Array out;
};

struct EpilogueArgs {
  Array y;
  Index width;
  Array bias;
  bool relu;
  Dropout dropout;
  Mix mix;
  Array out, bits;
};

struct EpilogueBackwardArgs {
  Array grad_out;
  Index width;
  Array bits;
  double scale;
  Array grad_y;
};

struct GateBackwardArgs {
  Array grad_skip;
  Index width;
  Array grad_h;
  Mix mix;
  Array gate, to_h, to_x, to_gate;
};

struct Matrix {
  const float* data;
  Index row_step, col_step;
};

struct ProductArgs {
  Matrix left, right;
  Index rows, inner, cols;
  Matrix addend;  // Its columns are adjacent.
  double share;
  float* out;
  Index parts;  // If not 0, `out` is [parts, rows, cols]: each the sum over a run of `inner`.
};

// The epilogue's `y` is its `out`.
struct LayerArgs {
  PropagateMixArgs gather;
  Array weight, root_weight;
  Array channel_gate;  // [width, 2 width]. Its logits go to the epilogue's.
  EpilogueArgs epilogue;
};

struct LayerTotals {
  Array weight, root_weight;
  Array channel_gate;  // [2, width, width]: the halves for x and for h.
  Array bias, gate;
};

struct LayerBackwardArgs {
  EpilogueBackwardArgs epilogue;  // Without `grad_y`, and without `bits` if all passed.
  Array weight, root_weight, channel_gate;
  GateBackwardArgs gate;  // `grad_h` is `to_h`. Without a weight, the mix has the shares.
  LayerTotals totals;
  Index parts;  // Runs of rows, none empty.
  Array sums;   // Scratch [parts, the totals' sizes together].
};

struct Attention {
  Array x_src, key_src, key_dst, att, edge_attr, edge_proj;
  Index heads, channels;
  Index stored_channels;  // Of x_src, of key_dst in GATv2, and of grad_out: zeros may pad them.
  double slope;
  Dropout dropout;
};

struct AttentionArgs {
  Csr csr;
  Attention in;
  Array bias, addend, out, stats, weights;
  Array interleaved;  // Scratch like x_src, which only the interleaved kernel takes.
};

struct AttentionBackwardArgs {
  Csr by_target, by_source;
  Attention in;
  Array stats, grad_out, grad_weights;
  // Scratch [targets, heads, 4]: what the pass by source needs of a target. The interleaved kernel
  // takes 2 channels + 4 a head, and leaves `sums` as [channels, heads].
  Array records;
  Array grad_x, grad_key_src, grad_key_dst, grad_edge;
  // Sums over nodes, with rows as wide as x_src. The first is att's gradient without the edges'
  // term. The others are `sum ds slope e[k]` for each column k of a projected `edge_attr`, or the
  // edges' term of att's gradient for an unprojected one.
  Array sums;
};

struct Messages {
  enum { kIdentity, kRelu, kLeakyRelu, kSigmoid, kTanh, kSilu };

  Array src, dst, edge, proj, gate, weight;
  Index heads, channels;
  bool gate_of_source;
  int act;
  double slope;
  int extreme;          // 1 for the maximum, -1 for the minimum, 0 for the sum.
  std::uint8_t* signs;  // A bit an element: whether the slope is 1. Forward writes them.
};

struct MessagesArgs {
  Csr csr;
  Messages in;
  Array out, best, ties;
};

// `in` has `src`, `dst` and a wide `edge` only if the messages are to be recomputed.
struct MessagesBackwardArgs {
  Csr csr;
  Messages in;
  bool by_source;
  Array grad, best;
  Array grad_own, grad_gate, grad_edge, grad_proj, grad_weight;  // `grad_proj` starts as zeros.
};

// The one list of kernels, which bindings.cpp reads too.
#define NASC_KERNELS(X, ...)                                \
  X(propagate, PropagateArgs, __VA_ARGS__)                  \
  X(propagate_mix, PropagateMixArgs, __VA_ARGS__)           \
  X(scatter, ScatterArgs, __VA_ARGS__)                      \
  X(edge_dot, EdgeDotArgs, __VA_ARGS__)                     \
  X(epilogue, EpilogueArgs, __VA_ARGS__)                    \
  X(epilogue_backward, EpilogueBackwardArgs, __VA_ARGS__)   \
  X(gate_backward, GateBackwardArgs, __VA_ARGS__)           \
  X(product, ProductArgs, __VA_ARGS__)                      \
  X(layer, LayerArgs, __VA_ARGS__)                          \
  X(layer_backward, LayerBackwardArgs, __VA_ARGS__)         \
  X(messages, MessagesArgs, __VA_ARGS__)                    \
  X(messages_backward, MessagesBackwardArgs, __VA_ARGS__)   \
  X(attention, AttentionArgs, __VA_ARGS__)                  \
  X(attention_backward, AttentionBackwardArgs, __VA_ARGS__) \
  X(attention_interleaved, AttentionArgs, __VA_ARGS__)      \
  X(attention_interleaved_backward, AttentionBackwardArgs, __VA_ARGS__)

#define NASC_DECLARE_KERNEL(name, Args, isa) void name(const Args&, int threads);
#define NASC_DECLARE_KERNELS(isa)        \
  namespace isa {                        \
  int vector_bytes();                    \
  NASC_KERNELS(NASC_DECLARE_KERNEL, isa) \
  }

NASC_DECLARE_KERNELS(baseline)
NASC_DECLARE_KERNELS(avx2)
NASC_DECLARE_KERNELS(avx512)

}  // namespace nasc
