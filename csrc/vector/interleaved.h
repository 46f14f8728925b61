// What the passes of attention_interleaved.cpp share. They keep a row channel by channel, so that
// lane l of every vector belongs to head l % H. A score is then a sum of whole vectors, and a
// weight multiplies a row without a broadcast. That is worth a copy of the rows where each has many
// edges.
#pragma once

#include "dropout.h"
#include "sweep.h"

namespace nasc::NASC_ISA::interleaved {

using V = Vec<float>;
constexpr int W = kLanes<float>, kLine = 16, kTile = 8;

inline float* floats(const Array& array) { return static_cast<float*>(array.data); }

// From [rows, cols] to [cols, rows]. Both are multiples of four.
NASC_INLINE void transpose(const float* from, Index rows, Index cols, float* to) {
  using Four = Lanes<float, 4>::Type;
  using Stored = Unaligned<float, 4>::Type;
  for (Index r = 0; r < rows; r += 4) {
    for (Index c = 0; c < cols; c += 4) {
      const auto in = [&](int i)
                          NASC_LAMBDA -> Four { return *(Stored*)(from + (r + i) * cols + c); };
      const auto out = [&](int i) NASC_LAMBDA { return (Stored*)(to + (c + i) * rows + r); };
      const Four a = NASC_SHUFFLE(in(0), in(1), 0, 4, 1, 5),
                 b = NASC_SHUFFLE(in(2), in(3), 0, 4, 1, 5);
      const Four d = NASC_SHUFFLE(in(0), in(1), 2, 6, 3, 7),
                 e = NASC_SHUFFLE(in(2), in(3), 2, 6, 3, 7);
      *out(0) = NASC_SHUFFLE(a, b, 0, 1, 4, 5), *out(1) = NASC_SHUFFLE(a, b, 2, 3, 6, 7);
      *out(2) = NASC_SHUFFLE(d, e, 0, 1, 4, 5), *out(3) = NASC_SHUFFLE(d, e, 2, 3, 6, 7);
    }
  }
}

// Leaves in each lane the sum of its head's lanes.
template <int H, class Vector>
NASC_INLINE Vector head_sums(Vector v) {
  constexpr int lanes = sizeof(Vector) / sizeof(float);
  if constexpr (lanes == 16) {
    v += NASC_SHUFFLE(v, v, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7);
    if (H == 4) v += NASC_SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11);
  } else if constexpr (lanes == 8 && H == 4) {
    v += NASC_SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3);
  }
  return v;
}

// The exponentials of four edges' values. Where heads fill half a vector or less, two share one.
template <int H, class Vector>
NASC_INLINE void four_exps(Vector* v) {
  constexpr int lanes = sizeof(Vector) / sizeof(float);
  if constexpr (2 * H > lanes) {
    exps_of_negative<4>(v);
  } else {
    const Mask<float> is_low = first_lanes<float>(lanes / 2);
    Vector pairs[] = {is_low ? v[0] : v[1], is_low ? v[2] : v[3]};
    exps_of_negative<2>(pairs);
    NASC_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Vector p = pairs[i];
      if constexpr (lanes == 8) {
        v[2 * i] = NASC_SHUFFLE(p, p, 0, 1, 2, 3, 0, 1, 2, 3);
        v[2 * i + 1] = NASC_SHUFFLE(p, p, 4, 5, 6, 7, 4, 5, 6, 7);
      } else {
        v[2 * i] = NASC_SHUFFLE(p, p, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7);
        v[2 * i + 1] =
            NASC_SHUFFLE(p, p, 8, 9, 10, 11, 12, 13, 14, 15, 8, 9, 10, 11, 12, 13, 14, 15);
      }
    }
  }
}

// Calls `use(Count<first edge>)` for each four of a tile's N edges.
template <int N, class Use>
NASC_INLINE void in_fours(Use use) {
  use(Count<0>{});
  if constexpr (N > 4) use(Count<4>{});
}

template <int H>
class Tile {
 public:
  static float* place(Index, float* state) { return state; }

 protected:
  // The pattern's columns have rows of `stride` floats in `table`, and each begins with its key.
  Tile(const Attention& in, const Csr& csr, const Array& table, Index stride)
      : in_(in),
        csr_(csr),
        size_(H * in.channels),
        table_(floats(table)),
        stride_(stride),
        entries_(csr.rowptr[csr.rows]),
        scratch_(6 * size_ + stride),
        att_(scratch_.get()),
        steep_(att_ + size_),
        flat_(steep_ + size_),
        minus_own_(flat_ + size_),
        own_(minus_own_ + size_),
        draft_(own_ + size_),
        zeros_(draft_ + size_) {
    interleave(floats(in.att), att_);
    for (Index c = 0; c < size_; ++c) steep_[c] = -att_[c], flat_[c] = -att_[c] * float(in.slope);
  }

  NASC_INLINE void interleave(const float* from, float* to) const {
    transpose(from, H, in_.channels, to);
  }
  NASC_INLINE void restore(const float* from, float* to) const {
    transpose(from, in_.channels, H, to);
  }

  // For the arrays that a pass takes in order, which the hardware is slow to notice beside a
  // gather.
  NASC_INLINE void request_after(const Array& array, Index row, Index size) const {
    if (row + 1 < csr_.rows) prefetch_bytes(floats(array) + (row + 1) * size, size * sizeof(float));
  }

  // Calls `visit(Count<N>)` for each tile of these entries, given the row's own interleaved key.
  // Spare edges read zeros.
  template <class Visit>
  NASC_INLINE void for_each_tile(const float* key, Index begin, Index end, Visit visit) {
    for (Index c = 0; c < size_; c += W) store(minus_own_ + c, 0 - load(key + c));
    for (first_ = begin; first_ < end; first_ += kTile) {
      count_ = smaller<Index>(kTile, end - first_);
      const std::int32_t* col = csr_.col + first_;
      if (count_ == kTile && first_ + 2 * kTile <= entries_) {
        NASC_UNROLL
        for (int i = 0; i < kTile; ++i) {
          at_[i] = table_ + col[i] * stride_, next_[i] = table_ + col[kTile + i] * stride_;
        }
      } else {
        for (int i = 0; i < kTile; ++i) {
          const float* row = table_ + col[smaller(i, count_ - 1)] * stride_;
          at_[i] = i < count_ ? row : zeros_;
          next_[i] = table_ + col[smaller<Index>(count_ + i, entries_ - first_ - 1)] * stride_;
        }
      }
      if (in_.dropout.on) draw_dropout();
      count_ > 4 ? visit(Count<kTile>{}) : visit(Count<4>{});
    }
  }

  // Calls `step(c)` for each vector of a row. The loops of a tile of N edges are numbered by their
  // phase and first edge, and each asks memory for its share of the next tile's first `kParts`
  // rows.
  template <int N, int kPhase, int kFirst, int kParts = 1, class Step>
  NASC_INLINE void along_row(Step step) const {
    constexpr int count = kTile / (N / 2), first = (kPhase * N + kFirst) / 4 * count;
    const float* next[count];
    NASC_UNROLL
    for (int i = 0; i < count; ++i) next[i] = next_[first + i];
    for (Index c = 0, size = size_; c < size; c += kLine) {
      NASC_UNROLL
      for (int i = 0; i < count * kParts; ++i) {
        // Two tiles of long rows would crowd the first-level cache.
        __builtin_prefetch(next[i / kParts] + kParts * c + i % kParts * kLine, 0, 4 - kParts);
      }
      NASC_UNROLL
      for (int part = 0; part < kLine; part += W) step(c + part);
    }
  }

  // Adds a vector's term to a score, as Tile::scores of tile.h does.
  NASC_INLINE V add_score(V sum, V key, Index c) const {
    const V z = load(minus_own_ + c) - key;
    return fma(by_sign(z, load(steep_ + c), load(flat_ + c)), z, sum);
  }

  NASC_INLINE V dropped(int i, V value) const { return in_.dropout.on ? value * kept_[i] : value; }

  // For an edge's numbers in an array of [ids, H].
  NASC_INLINE float* by_id(const Array& array, Index entry) const {
    return floats(array) + csr_.ids[entry] * H;
  }

  // For both backward passes: adds the returned weights' gradient, and clears the spare edges.
  template <int N>
  NASC_INLINE void complete(const Array& grad_weights, V (&p)[N], V (&dp)[N]) const {
    for (int i = 0; grad_weights.data && i < count_; ++i) {
      dp[i] += spread(by_id(grad_weights, first_ + i));
    }
    for (int i = count_; i < N; ++i) p[i] = dp[i] = V{};
  }

  static NASC_INLINE V spread(const float* heads) {
#if defined(__AVX512F__)
    if constexpr (H == 4) return _mm512_broadcast_f32x4(_mm_loadu_ps(heads));
    if constexpr (H == 8) return _mm512_broadcast_f32x8(_mm256_loadu_ps(heads));
#elif defined(__AVX2__)
    if constexpr (H == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(heads));
#endif
    return H == W ? load(heads) : spread(heads, 1);
  }

  static NASC_INLINE V spread(const float* heads, Index step) {
    V value;
    NASC_UNROLL
    for (int lane = 0; lane < W; ++lane) value[lane] = heads[lane % H * step];
    return value;
  }

  static NASC_INLINE void put(float* heads, V value, Index step = 1) {
    NASC_UNROLL
    for (int h = 0; h < H; ++h) heads[h * step] = value[h];
  }

  const Attention in_;
  const Csr csr_;
  const Index size_;
  const float* const table_;
  const Index stride_, entries_;
  const Scratch<float> scratch_;
  float *const att_, *const steep_, *const flat_, *const minus_own_;
  float *const own_, *const draft_;  // Two rows for a pass's own use.
  const float *const zeros_, *at_[kTile], *next_[kTile];
  Index first_;
  int count_;

 private:
  NASC_RARE void draw_dropout() {
    Hash<float> heads;
    for (int lane = 0; lane < W; ++lane) heads[lane] = lane % H * kColumnStep;
    NASC_UNROLL
    for (int i = 0; i < kTile; ++i) {
      const Index id = csr_.ids[first_ + smaller(i, count_ - 1)];
      const Hash<float> counter = heads + row_key<std::uint32_t>(in_.dropout, id, id >> 32);
      const V scale = splat(float(in_.dropout.scale));
      kept_[i] = where(survives<float>(in_.dropout.threshold, counter), scale);
    }
  }

  V kept_[kTile];
};

}  // namespace nasc::NASC_ISA::interleaved
