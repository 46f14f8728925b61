// The arguments of dot attention's kernels.
#pragma once

#include "kernels.h"

namespace nasc {

// The keys or the values.
struct DotSide {
  Array nodes, edge;
  Index channels;
  Index narrow;  // The width of an `edge` that serves all heads, else 0.
};

struct DotAttention {
  Array query, edge_query;
  DotSide key, value;
  Array bias, keep;
  Index heads;
  double scale;
};

struct DotAttentionArgs {
  Csr csr;
  DotAttention in;
  Array out, edge_sums, scores, stats;
};

struct DotAttentionGrads {
  Array query, key, value, key_edge, value_edge, bias, edge_query;
};

struct DotAttentionBackwardArgs {
  Csr by_target, by_source;
  DotAttention in;
  bool is_shared;  // Whether `grads.key_edge` takes the value's share too.
  Array scores, stats, grad_out, grad_sums;
  Array centres;  // Scratch [targets, heads, 2], of which only the hubs' rows are used.
  Array factors;  // Scratch [edges, 2, heads]: what the pass by source needs of an edge.
  DotAttentionGrads grads;
};

#define NASC_DOT_ATTENTION_KERNELS(X, ...)        \
  X(dot_attention, DotAttentionArgs, __VA_ARGS__) \
  X(dot_attention_backward, DotAttentionBackwardArgs, __VA_ARGS__)

NASC_DECLARE_KERNELS(NASC_DOT_ATTENTION_KERNELS)

}  // namespace nasc
