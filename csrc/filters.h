// The arguments of the filters' kernels.
#pragma once

#include "kernels.h"

namespace nasc {

// An operand that the pass does not read is absent.
struct FilterArgs {
  Csr csr;
  Array own, other, basis, matrix, weight;
  Index own_heads, other_heads, heads, channels;
  Index rank;    // 0 if `basis` is the filter itself.
  Index parts;   // Runs of entries, none empty.
  Array to_own;  // It starts as zeros.
  Array to_basis;
  Array to_matrix;  // [parts, rank, channels]: each run's sum.
  Array to_weight;
};

struct SmoothArgs {
  enum { kSoftplus, kSilu };

  Array z, first, second;
  int act, order;
  double shift;
  Array out;
};

inline bool suits_16_lanes(const FilterArgs& a) { return a.channels > 8 && a.channels % 16 != 8; }
inline bool suits_16_lanes(const SmoothArgs&) { return true; }

#define NASC_FILTER_KERNELS(X, ...)       \
  X(filter_pass, FilterArgs, __VA_ARGS__) \
  X(smooth, SmoothArgs, __VA_ARGS__)

NASC_DECLARE_KERNELS(NASC_FILTER_KERNELS)

}  // namespace nasc
