// The arguments of the kernels that meet a row's matrix with two vectors of each of its edges.
#pragma once

#include "kernels.h"

namespace nasc {

// Two of the three arrays are read, and the kernel's name says which it writes.
struct OuterArgs {
  Csr csr;
  Array matrices;  // [rows, height, width]
  Array left;      // [ids, height]
  Array right;     // [ids, width], or if it is read `by_col`, [cols, width]
  Index height, width;
  bool by_col;
};

#define NASC_OUTER_KERNELS(X, ...)        \
  X(outer_sum, OuterArgs, __VA_ARGS__)    \
  X(product_left, OuterArgs, __VA_ARGS__) \
  X(product_right, OuterArgs, __VA_ARGS__)

NASC_DECLARE_KERNELS(NASC_OUTER_KERNELS)

}  // namespace nasc
