// A maximum's state is a row of values, and then a row that counts the edges that have them.
#pragma once

#include "rows.h"

namespace nasc::NASC_ISA {

// NaN wins, and stays.
template <class V>
NASC_INLINE void contend(V& best, V& ties, V value, V count) {
  const auto wins = (value > best) | (value != value);
  ties = wins ? count : add_where(value == best, count, ties);
  best = wins ? value : best;
}

template <class T>
NASC_INLINE void merge_extremes(T* state, const T* other, Index size) {
  for (Index c = 0; c < size; c += kLanes<T>) {
    Vec<T> best = load(state + c), ties = load(state + size + c);
    contend(best, ties, load(other + c), load(other + size + c));
    store(state + c, best), store(state + size + c, ties);
  }
}

// A minimum is the maximum of -m, and has the `sign` -1.
template <class T>
NASC_INLINE void finish_extremes(const T* state, Index size, T sign, T* out, T* best, T* ties) {
  for (Index c = 0; c < size; c += kLanes<T>) {
    const Vec<T> count = load(state + size + c), value = where(count > 0, load(state + c) * sign);
    store(out + c, value), store(best + c, value);
    store(ties + c, where(value == value, add_where(value == 0, splat<T>(1), count)));
  }
}

}  // namespace nasc::NASC_ISA
