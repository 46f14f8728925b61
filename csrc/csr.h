// Graph preparation. Compiled once, for the baseline: all of it is bound by memory.
#pragma once

#include "kernels.h"

namespace nasc {

struct BuildCsrArgs {
  const std::int32_t *row, *col;
  Index edges, rows;
  bool drop_loops;
  Index added_loops;
  Index* rowptr;
  std::int32_t* out_col;  // Room for edges + added_loops, as in `ids`, which may be null.
  Index* ids;
};

struct EdgeValuesArgs {
  Csr csr;
  Array weight, row_scale, col_scale, out;
};

struct DegreeScaleArgs {
  Csr csr;
  bool root;
  Array out;
};

// A stable counting sort by row. Each added loop ends its row.
void build_csr(const BuildCsrArgs&, int threads);

void edge_values(const EdgeValuesArgs&, int threads);

void degree_scale(const DegreeScaleArgs&, int threads);

bool same_bytes(const char* a, const char* b, Index bytes, int threads);

bool same_indices(const Index* wide, const std::int32_t* narrow, Index count, int threads);

}  // namespace nasc
