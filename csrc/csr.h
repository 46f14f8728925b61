// Graph preparation. Compiled once, for the baseline: all of it is bound by memory.
#pragma once

#include "kernels.h"

namespace nasc {

struct SurveyArgs {
  const char* given;  // [2, edges]
  bool is_int64;
  Index edges;
  std::int32_t* copy;
};

struct Survey {
  Index lowest[2], highest[2], loops;
  bool is_sorted[2];
};

struct SortArgs {
  const std::int32_t* ends;  // [2, edges]
  Index edges, side, rows;
  bool drop_loops;
  Index added_loops;
  Index* rowptr;
  std::int32_t* col;
  Index* ids;  // May be null.
};

struct EdgeValuesArgs {
  Csr csr;
  Index sources, targets;
  Array weight;
  bool sym, mean;
  Array root;
  double lone;
  const Index* target_rowptr;  // Null if the rows are the targets.
  Array out;
};

Survey survey(const SurveyArgs&, int threads);

// A stable counting sort by row. Each added loop ends its row.
void sort_edges(const SortArgs&, int threads);

void edge_values(const EdgeValuesArgs&, int threads);

bool same_bytes(const char* a, const char* b, Index bytes, int threads);

bool same_indices(const Index* wide, const std::int32_t* narrow, Index count, int threads);

}  // namespace nasc
