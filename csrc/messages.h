// The arguments of the messages' kernels.
#pragma once

#include "kernels.h"

namespace nasc {

struct Activation {
  enum {
    kIdentity,
    kRelu,
    kLeakyRelu,
    kSigmoid,
    kTanh,
    kSilu,
    kGelu,
    kGeluTanh,
    kElu,
    kSoftplus,
    kSquare
  };

  int kind;
  double slope, threshold;
};

struct Messages {
  enum { kTarget, kSource, kKind };  // The sides.

  Array src, dst, edge, proj, gate, weight, temperature;
  Index heads, channels;
  const std::int32_t* third;
  int gate_side;
  bool is_gate_inside, edge_of_kind, is_pair, is_semi_grad;
  Activation act, second;
  double shift;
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
  int side;
  Array grad, best;
  Array grad_own, grad_gate, grad_edge, grad_proj, grad_weight;  // `grad_proj` starts as zeros.
  Array grad_temperature;
};

#define NASC_MESSAGE_KERNELS(X, ...)     \
  X(messages, MessagesArgs, __VA_ARGS__) \
  X(messages_backward, MessagesBackwardArgs, __VA_ARGS__)

NASC_DECLARE_KERNELS(NASC_MESSAGE_KERNELS)

}  // namespace nasc
