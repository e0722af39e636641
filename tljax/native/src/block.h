// What the formats' decoders share. A decoder reads one block of kLanes weight rows, a row to a lane,
// from the layout that layout.py describes.
//
// In a quantized block, value = d * scale(group) * (code - kOffset) + bias(group). `codes(j)` holds the
// codes of values 4j to 4j + 3, a byte each, and byte `scale_byte(g)` of `scales(g)` is the scale of group g.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace tljax {

template <int kValuesInBlock, int kBytesInBlock>
struct Block {
  static constexpr int kValues = kValuesInBlock, kBytes = kBytesInBlock, kGroup = 32, kOffset = 0;
  static constexpr bool kFloat = false, kBiased = false, kSigned = false, kSignedScales = true, kLookedUp = false;

  INLINE Block(const Weights& w, const uint32_t* rows, int64_t index) {
    if constexpr (kBytes % 4 == 0) {
      body = rows + index * (kBytes / 4) * kTileRows;
    } else {
      constexpr uint64_t kMembers = 4 / (kBytes % 4);
      const uint32_t* set = rows + index / kMembers * (kMembers * kBytes / 4) * kTileRows;
      body = set + (1 + index % kMembers * (kBytes / 4)) * kTileRows;
      lone_scale = load<Words>(set) >> uint32_t(32 / kMembers * (index % kMembers));
    }
    // Where a strip is two tiles, what follows a tile in its stream is the next tile but one.
    const int64_t tile_bytes = kLine * w.words;
    const bool leaves_tile = kLanes == kTileRows && index * kBytes * kTileRows + kAhead >= tile_bytes;
    upcoming[0] = uintptr_t(body) + kAhead + (leaves_tile ? tile_bytes : 0);
    upcoming[1] = upcoming[0] + kBytes * kTileRows / 2;
    // Where a strip is one tile, memory comes faster in two streams: the halves of the next window. A small
    // weight that threads share would lose more by the first window of each share, which nothing asks for.
    const uintptr_t size = 4 * w.n * w.words;
    if (kStreams == 2 && size >= (w.next ? 2 * kWindow : kLargeWeight)) {
      const uintptr_t read = uintptr_t(body) - uintptr_t(w.tiles);
      UNROLLED for (int i = 0; i < 2; ++i) {
        const uintptr_t ahead = (read & -kWindow) + kWindow + (read % kWindow + i * kWindow) / 2;
        upcoming[i] = ahead + (ahead >= size && w.next ? uintptr_t(w.next) - size : uintptr_t(w.tiles));
      }
    }
  }
  // Asks for a later block's memory: the `part`-th of `parts` shares of it, since a burst of requests stalls.
  // The address may lie past the array, which a prefetch allows.
  INLINE void prefetch(int part, int parts) const {
    if (kStreams == 2 && parts == 1) return prefetch_share(0, 2), prefetch_share(1, 2);
    prefetch_share(part, parts);
  }
  INLINE Words word(int i) const { return load<Words>(body + i * kTileRows); }
  INLINE Floats d() const { return low_half(kBytes % 4 ? lone_scale : word(0)); }
  static constexpr int scale_byte(int g) { return g % 4; }
  // Runs of `run` words hold their low nibbles first, then their high ones.
  INLINE Words nibbles(int first, int run, int j) const {
    return field(word(first + j / (2 * run) * run + j % run), j / run % 2 * 4, 4);
  }
  INLINE Words crumbs(int first, int j, int to = 0) const {
    return field(word(first + j / 32 * 8 + j % 8), j / 8 % 4 * 2, 2, to);
  }

  const uint32_t* body;
  Words lone_scale{};

 private:
  // 6 KB are asked for ahead, in one stream or two.
  static constexpr int kLine = 4 * kTileRows, kAhead = kLanes == kTileRows ? 3072 : 6144;
  static constexpr int kWindow = 32 << 10, kLargeWeight = 2 << 20;
  // Blocks smaller than Q8_0's spend more on the addresses of two streams than they gain.
  static constexpr int kStreams = kLanes == 8 && kBytes >= 34 ? 2 : 1;
  uintptr_t upcoming[2];

  INLINE void prefetch_share(int part, int parts) const {
    const int lines = ceil_div(kBytes, 4 * parts), first = ceil_div(kBytes, 4) * (part / kStreams) / parts;
    UNROLLED for (int i = 0; i < lines; ++i) {
      __builtin_prefetch((const void*)(upcoming[part % kStreams] + kLine * (first + i)), 0, kStreams == 2 ? 2 : 3);
    }
  }
};

// Prefetches for a strip's two blocks, which may share their cache lines. A block that looks up its codes
// prefetches as it does so.
template <class F>
INLINE void prefetch_weights(const F& left, const F& right, int part, int parts) {
  if constexpr (!F::kLookedUp) {
    left.prefetch(part, parts);
    if (kLanes == kTileRows) right.prefetch(part, parts);
  }
}

}  // namespace tljax
