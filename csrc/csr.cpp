#include "csr.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

namespace nasc {
namespace {

constexpr Index kParallelFrom = 1 << 15;
constexpr Index kBlock = 1 << 12;
constexpr Index kRowsAtOnce = 512, kSpread = 8, kAhead = 16;

template <class T>
Survey survey_as(const SurveyArgs& a, int threads) {
  Survey found{{0, 0}, {-1, -1}, 0, {true, true}};
  const Index edges = a.edges;
  for (int side = 0; side < 2 && edges; ++side) {
    const T* given = reinterpret_cast<const T*>(a.given) + side * edges;
    std::int32_t* copy = a.copy + side * edges;
    T lowest = given[0], highest = given[0];
#pragma omp parallel for reduction(min : lowest) reduction(max : highest) \
    num_threads(threads) if (edges > kParallelFrom)
    for (Index e = 0; e < edges; ++e) {
      const T index = given[e];
      lowest = std::min(lowest, index), highest = std::max(highest, index);
      copy[e] = static_cast<std::int32_t>(index);
    }
    found.lowest[side] = lowest, found.highest[side] = highest;
    found.is_sorted[side] = std::is_sorted(copy, copy + edges);
  }
  const std::int32_t* copy = a.copy;
  Index loops = 0;
#pragma omp parallel for reduction(+ : loops) num_threads(threads) if (edges > 4 * kParallelFrom)
  for (Index e = 0; e < edges; ++e) loops += copy[e] == copy[edges + e];
  found.loops = loops;
  return found;
}

template <class T>
void edge_values_as(const EdgeValuesArgs& a, int threads) {
  const Csr csr = a.csr;
  const Index* counted = a.target_rowptr ? a.target_rowptr : csr.rowptr;
  const T* root = static_cast<const T*>(a.root.data);
  const bool scaled = a.sym || a.mean;
  std::vector<T> of_target(scaled ? a.targets : 0), of_source(a.sym ? a.sources : 0, T(a.lone));
#pragma omp parallel for num_threads(threads) if (a.targets > kParallelFrom)
  for (Index node = 0; node < Index(of_target.size()); ++node) {
    const T count = counted[node + 1] - counted[node];
    const T own = !a.sym ? 1 : root ? root[node] : count ? 1 / std::sqrt(count) : 0;
    of_target[node] = !a.mean ? own : count ? own * (1 / count) : 0;
    if (a.sym && node < a.sources) of_source[node] = own;
  }
  const T* row_scale = scaled ? of_target.data() : nullptr;
  const T* col_scale = a.sym ? of_source.data() : nullptr;
  if (a.target_rowptr) std::swap(row_scale, col_scale);
  const T* weight = static_cast<const T*>(a.weight.data);
  T* out = static_cast<T*>(a.out.data);
  const bool by_target = !a.target_rowptr;
  // Short rows make a loop over each row's entries mispredict. So the rows' scales are first spread
  // several at a time, each row overwriting the last one's excess, and the rest is one flat loop.
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (a.out.size > kParallelFrom)
  for (Index first = 0; first < csr.rows; first += kRowsAtOnce) {
    const Index last = std::min(csr.rows, first + kRowsAtOnce);
    const Index begin = csr.rowptr[first], end = csr.rowptr[last];
    for (Index row = first; row_scale && row < last; ++row) {
      const T scale = row_scale[row];
      Index e = csr.rowptr[row];
      const Index stop = csr.rowptr[row + 1];
      if (stop + kSpread > end) {
        std::fill(out + e, out + stop, scale);
        continue;
      }
      do {
        std::fill_n(out + e, kSpread, scale);
      } while ((e += kSpread) < stop);
    }
    for (Index e = begin; (col_scale || weight || !row_scale) && e < end; ++e) {
      // The target's scale meets the weight first: the two scales of tiny weights would overflow.
      const T of_row = row_scale ? out[e] : T(1), of_col = col_scale ? col_scale[csr.col[e]] : T(1);
      const T own = weight ? weight[csr.ids[e]] : T(1);
      out[e] = by_target ? own * of_row * of_col : own * of_col * of_row;
    }
  }
}

template <class Count, bool kDropsLoops>
void sort_as(const SortArgs a, int threads) {
  const std::int32_t *row_of = a.ends + a.side * a.edges, *col_of = a.ends + (1 - a.side) * a.edges;
  // Each share of the edges has its own counts, so there are only as many as the edges pay for.
  const Index affordable = a.edges < kParallelFrom ? 1 : a.edges / std::max<Index>(a.rows, 1);
  const Index shares = std::clamp<Index>(affordable, 1, threads);
  std::vector<Count> counts(shares * a.rows);
  auto for_each_edge = [&](auto visit) {
#pragma omp parallel for num_threads(threads) if (shares > 1) firstprivate(visit, row_of, col_of)
    for (Index share = 0; share < shares; ++share) {
      Count* of_share = counts.data() + share * a.rows;
      for (Index e = a.edges * share / shares, end = a.edges * (share + 1) / shares; e < end; ++e) {
        if (!(kDropsLoops && row_of[e] == col_of[e])) visit(e, of_share, end);
      }
    }
  };

  for_each_edge([row_of](Index e, Count* count, Index) { ++count[row_of[e]]; });
  Index slot = 0;
  for (Index row = 0; row < a.rows; ++row) {
    a.rowptr[row] = slot;
    for (Index share = 0; share < shares; ++share) {
      Count& count = counts[share * a.rows + row];
      const Index first = slot;
      slot += count;
      count = first;
    }
    if (row < a.added_loops) {
      if (a.ids) a.ids[slot] = a.edges + row;
      a.col[slot++] = static_cast<std::int32_t>(row);
    }
  }
  a.rowptr[a.rows] = slot;
  for_each_edge([row_of, col_of, col = a.col, ids = a.ids](Index e, Count* next, Index end) {
    // Stores that miss the cache wait for each other, and requests do not.
    const Index upcoming = next[row_of[std::min(e + kAhead, end - 1)]], at = next[row_of[e]]++;
    __builtin_prefetch(col + upcoming, 1);
    col[at] = col_of[e];
    if (ids) __builtin_prefetch(ids + upcoming, 1), ids[at] = e;
  });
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

Survey survey(const SurveyArgs& a, int threads) {
  return a.is_int64 ? survey_as<Index>(a, threads) : survey_as<std::int32_t>(a, threads);
}

void sort_edges(const SortArgs& a, int threads) {
  if (a.edges + a.added_loops > UINT32_MAX) {
    a.drop_loops ? sort_as<Index, true>(a, threads) : sort_as<Index, false>(a, threads);
  } else {
    using Count = std::uint32_t;
    a.drop_loops ? sort_as<Count, true>(a, threads) : sort_as<Count, false>(a, threads);
  }
}

void edge_values(const EdgeValuesArgs& a, int threads) {
  a.out.dtype == Dtype::f64 ? edge_values_as<double>(a, threads)
                            : edge_values_as<float>(a, threads);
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
