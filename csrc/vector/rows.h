// Rows of a tensor as the kernels want them: in the accumulation type, with each head padded by
// zeros to whole vectors. A row that is stored like that is used in place; others pass through
// scratch. So the arithmetic is written once, with no dtypes and no tails.
#pragma once

#include "../schedule.h"
#include "formats.h"

namespace nasc::NASC_ISA {

template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : memory_(count * sizeof(T)) {}
  NASC_INLINE T* get() const { return static_cast<T*>(memory_.data); }

 private:
  Memory memory_;
};

template <class T>
struct Layout {
  Layout(Index heads, Index channels)
      : heads(heads), channels(channels), head(padded<T>(channels)), size(heads * head) {}
  explicit Layout(Index width) : Layout(1, width) {}

  Index heads, channels;
  Index head, size;  // Padded lengths of a head and of a row.
};

NASC_INLINE void prefetch_bytes(const void* from, Index bytes) {
  const char* start = static_cast<const char*>(from);
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(start + at);
  if (bytes % 64) __builtin_prefetch(start + bytes - 1);
  asm volatile("");  // Or GCC takes a function that only prefetches for dead code.
}

template <class T>
class Rows {
 public:
  // Up to `slots` rows can be in use at once.
  Rows(const Array& array, Layout<T> layout, Index slots = 1)
      : array_(array),
        layout_(layout),
        width_(layout.heads * layout.channels),
        bytes_(width_ * (is_narrow() ? 2 : sizeof(T))),
        in_place_(!is_narrow() && layout.size == width_),
        scratch_(in_place_ || !array.data ? 0 : slots * layout.size) {}

  explicit operator bool() const { return array_.data; }
  Index count() const { return array_.size / width_; }
  bool in_place() const { return in_place_; }

  // Only for rows that are used in place.
  NASC_INLINE T* address(Index row) const { return static_cast<T*>(array_.data) + row * width_; }

  NASC_INLINE const T* read(Index row, Index slot = 0) const {
    return in_place_ ? address(row) : convert_in(row, slot);
  }

  // Where to put a row, which `commit` then makes final.
  NASC_INLINE T* draft(Index row) const { return in_place_ ? address(row) : scratch_.get(); }

  NASC_INLINE void commit(Index row) const {
    if (!in_place_) convert_out(row);
  }

  NASC_INLINE void prefetch(Index row) const {
    prefetch_bytes(static_cast<const char*>(array_.data) + row * bytes_, bytes_);
  }

  // For a pass that takes rows in order, which the hardware is slow to notice beside a gather.
  NASC_INLINE void prefetch_after(Index row) const {
    if (array_.data && (row + 5) * width_ <= array_.size) prefetch(row + 4);
  }

 private:
  static constexpr int W = kLanes<T>;

  bool is_narrow() const { return array_.dtype == Dtype::bf16 || array_.dtype == Dtype::f16; }

  NASC_RARE const T* convert_in(Index row, Index slot) const {
    const Layout<T> l = layout_;
    T* const start = scratch_.get() + slot * l.size;
    with_stored<T>(array_, [&](const auto* data) {
      const auto *from = data + row * width_, *end = data + array_.size;
      if (l.size == width_) {
        for (Index c = 0; c < l.size; c += W) store(start + c, load(from + c));
        return;
      }
      for (T* to = start; to < start + l.size; to += l.head, from += l.channels) {
        Index c = 0;
        for (; c + W <= l.channels; c += W) store(to + c, load(from + c));
        store(to + c, load_part<T>(from + c, l.channels - c, end));
      }
    });
    return start;
  }

  NASC_RARE void convert_out(Index row) const {
    const Layout<T> l = layout_;
    const T* const start = scratch_.get();
    with_stored<T>(array_, [&](auto* data) {
      auto* to = data + row * width_;
      for (const T* from = start; from < start + l.size; from += l.head, to += l.channels) {
        Index c = 0;
        for (; c + W <= l.channels; c += W) store(to + c, load(from + c));
        if (c < l.channels) store_part<T>(to + c, l.channels - c, load(from + c));
      }
    });
  }

  const Array array_;
  const Layout<T> layout_;
  const Index width_, bytes_;
  const bool in_place_;
  const Scratch<T> scratch_;
};

// A small parameter, all of whose rows are read at the start. `data` is null for an absent one.
template <class T>
class Table {
 public:
  Table(const Array& array, Layout<T> layout)
      : count(array.size / (layout.heads * layout.channels)),
        rows_(array, layout, count),
        data(count ? rows_.read(0) : nullptr) {
    for (Index row = 1; row < count; ++row) rows_.read(row, row);
  }

  const Index count;

 private:
  const Rows<T> rows_;

 public:
  const T* const data;
};

template <class T>
NASC_INLINE void clear(T* row, Index size) {
  for (Index c = 0; c < size; c += kLanes<T>) store(row + c, Vec<T>{});
}

template <class T>
NASC_INLINE void add_to(T* sum, const T* row, Index size) {
  for (Index c = 0; c < size; c += kLanes<T>) store(sum + c, load(sum + c) + load(row + c));
}

}  // namespace nasc::NASC_ISA
