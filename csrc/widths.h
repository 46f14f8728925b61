// Which calls AVX-512 takes. A row that whole 8-lane vectors hold better stays with AVX2, which
// then uses it in place. Both passes of an op have the same widths, so they round alike.
#pragma once

#include "dot_attention.h"
#include "kernels.h"
#include "messages.h"

namespace nasc {

inline bool suits_16_lanes(Index width) { return width > 8 && width % 16 != 8; }

template <class Args>
bool suits_16_lanes(const Args& a) {
  return suits_16_lanes(a.width);
}

inline bool suits_16_lanes(const ProductArgs& a) { return a.cols > 16; }

inline bool suits_16_lanes(const LayerArgs& a) {
  return a.gather.width % 16 == 0 && a.epilogue.width % 16 == 0;
}

inline bool suits_16_lanes(const LayerBackwardArgs& a) {
  return a.gate.width % 16 == 0 && a.epilogue.width % 16 == 0;
}

inline bool suits_16_lanes(const MessagesArgs& a) { return suits_16_lanes(a.in.channels); }

inline bool suits_16_lanes(const MessagesBackwardArgs& a) { return suits_16_lanes(a.in.channels); }

inline bool suits_16_lanes(const DotAttention& in) {
  return suits_16_lanes(in.key.channels) && suits_16_lanes(in.value.channels);
}

inline bool suits_16_lanes(const DotAttentionArgs& a) { return suits_16_lanes(a.in); }

inline bool suits_16_lanes(const DotAttentionBackwardArgs& a) { return suits_16_lanes(a.in); }

inline bool suits_16_lanes(const AttentionArgs& a) {
  return a.interleaved.data || suits_16_lanes(a.in.stored_channels);
}

inline bool suits_16_lanes(const AttentionBackwardArgs& a) {
  const bool is_interleaved = a.records.size > 2 * a.stats.size;
  return is_interleaved || suits_16_lanes(a.in.stored_channels);
}

}  // namespace nasc
