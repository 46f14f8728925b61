// The arguments of the messages' kernels.
#pragma once

#include "kernels.h"

namespace nasc {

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

#define NASC_MESSAGE_KERNELS(X, ...)     \
  X(messages, MessagesArgs, __VA_ARGS__) \
  X(messages_backward, MessagesBackwardArgs, __VA_ARGS__)

NASC_DECLARE_KERNELS(NASC_MESSAGE_KERNELS)

}  // namespace nasc
