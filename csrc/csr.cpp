#include "csr.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace nasc {
namespace {

constexpr Index kParallelFrom = 1 << 15;
constexpr Index kBlock = 1 << 12;

template <class T>
void edge_values_as(const EdgeValuesArgs& a, int threads) {
  const T* weight = static_cast<const T*>(a.weight.data);
  const T* row_scale = static_cast<const T*>(a.row_scale.data);
  const T* col_scale = static_cast<const T*>(a.col_scale.data);
  T* out = static_cast<T*>(a.out.data);
  const Csr csr = a.csr;
#pragma omp parallel for schedule(dynamic, 512) num_threads(threads) if (a.out.size > kParallelFrom)
  for (Index row = 0; row < csr.rows; ++row) {
    const T of_row = row_scale ? row_scale[row] : T(1);
    for (Index e = csr.rowptr[row]; e < csr.rowptr[row + 1]; ++e) {
      // The scales first, so that a matrix and its transpose get the same bits.
      const T scale = col_scale ? of_row * col_scale[csr.col[e]] : of_row;
      out[e] = weight ? weight[csr.ids[e]] * scale : scale;
    }
  }
}

template <class T>
void degree_scale_as(const DegreeScaleArgs& a, int threads) {
#pragma omp parallel for num_threads(threads) if (a.csr.rows > kParallelFrom)
  for (Index row = 0; row < a.csr.rows; ++row) {
    const T degree = a.csr.rowptr[row + 1] - a.csr.rowptr[row];
    static_cast<T*>(a.out.data)[row] = degree ? 1 / (a.root ? std::sqrt(degree) : degree) : 0;
  }
}

template <class Differs>
bool no_block_differs(Index count, int threads, Differs differs) {
  bool any = false;
#pragma omp parallel for reduction(|| : any) num_threads(threads) if (count > 4 * kParallelFrom)
  for (Index begin = 0; begin < count; begin += kBlock) {
    any = any || differs(begin, std::min(count, begin + kBlock));
  }
  return !any;
}

}  // namespace

void build_csr(const BuildCsrArgs& args, int threads) {
  const BuildCsrArgs a = args;
  // Each share of the edges has its own counts, so there are only as many as the edges pay for.
  const Index affordable = a.edges < kParallelFrom ? 1 : a.edges / std::max<Index>(a.rows, 1);
  const Index shares = std::clamp<Index>(affordable, 1, threads);
  std::vector<Index> counts(shares * a.rows);
  auto for_each_edge = [&](auto visit) {
#pragma omp parallel for num_threads(threads) if (shares > 1)
    for (Index share = 0; share < shares; ++share) {
      Index* of_share = counts.data() + share * a.rows;
      for (Index e = a.edges * share / shares, end = a.edges * (share + 1) / shares; e < end; ++e) {
        if (!(a.drop_loops && a.row[e] == a.col[e])) visit(e, of_share[a.row[e]]);
      }
    }
  };

  for_each_edge([](Index, Index& count) { ++count; });
  Index slot = 0;
  for (Index row = 0; row < a.rows; ++row) {
    a.rowptr[row] = slot;
    for (Index share = 0; share < shares; ++share) {
      Index& count = counts[share * a.rows + row];
      const Index first = slot;
      slot += count;
      count = first;
    }
    if (row < a.added_loops) {
      if (a.ids) a.ids[slot] = a.edges + row;
      a.out_col[slot++] = static_cast<std::int32_t>(row);
    }
  }
  a.rowptr[a.rows] = slot;
  for_each_edge([a](Index e, Index& next) {
    const Index at = next++;
    a.out_col[at] = a.col[e];
    if (a.ids) a.ids[at] = e;
  });
}

void edge_values(const EdgeValuesArgs& a, int threads) {
  a.out.dtype == Dtype::f64 ? edge_values_as<double>(a, threads)
                            : edge_values_as<float>(a, threads);
}

void degree_scale(const DegreeScaleArgs& a, int threads) {
  a.out.dtype == Dtype::f64 ? degree_scale_as<double>(a, threads)
                            : degree_scale_as<float>(a, threads);
}

bool same_bytes(const char* a, const char* b, Index bytes, int threads) {
  return no_block_differs(bytes, threads, [=](Index begin, Index end) {
    return std::memcmp(a + begin, b + begin, end - begin) != 0;
  });
}

bool same_indices(const Index* wide, const std::int32_t* narrow, Index count, int threads) {
  return no_block_differs(count, threads, [=](Index begin, Index end) {
    Index difference = 0;  // `narrow` is checked, so never negative.
    for (Index i = begin; i < end; ++i) difference |= wide[i] ^ std::uint32_t(narrow[i]);
    return difference != 0;
  });
}

}  // namespace nasc
