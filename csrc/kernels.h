// The kernels' arguments. nasc_kernels/backends/interface/ says what each one means. Some families
// have a header of their own. These are shared by every instruction set, so they hold no code.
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

// A header's list of kernels, which bindings.cpp reads too.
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
  X(attention, AttentionArgs, __VA_ARGS__)                  \
  X(attention_backward, AttentionBackwardArgs, __VA_ARGS__) \
  X(attention_interleaved, AttentionArgs, __VA_ARGS__)      \
  X(attention_interleaved_backward, AttentionBackwardArgs, __VA_ARGS__)

#define NASC_DECLARE_KERNEL(name, Args, isa) void name(const Args&, int threads);
#define NASC_DECLARE_FOR(list, isa) \
  namespace isa {                   \
  int vector_bytes();               \
  list(NASC_DECLARE_KERNEL, isa)    \
  }
#define NASC_DECLARE_KERNELS(list) \
  NASC_DECLARE_FOR(list, baseline) NASC_DECLARE_FOR(list, avx2) NASC_DECLARE_FOR(list, avx512)

NASC_DECLARE_KERNELS(NASC_KERNELS)

}  // namespace nasc
