// Views of the operands, and the units in which the kernels walk them.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "simd.h"

namespace tljax {

constexpr int kTileRows = 16;
// Every inner loop fills two vectors of output columns: a strip.
constexpr int kStrip = 2 * kLanes;
// Weights are decoded a span of k at a time, which is one K-quant block.
constexpr int kSpan = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Weights {
  const uint32_t* tiles;
  int64_t n, k, words;
  // Where one thread reads all of these weights, the ones that it will probably read next.
  const uint32_t* next = nullptr;

  int64_t strips() const { return ceil_div(n, kStrip); }

  // The first words of a strip's two halves. Where the second would lie past the last tile, the first repeats.
  INLINE std::array<const uint32_t*, 2> halves(int64_t strip) const {
    const int64_t row = strip * kStrip;
    const uint32_t* first = tiles + row / kTileRows * words * kTileRows + row % kTileRows;
    if (kLanes < kTileRows) return {first, first + kLanes};
    return {first, row + kTileRows < n ? first + words * kTileRows : first};
  }
};

template <class Float>
struct Rows {
  Float* data;
  int64_t count, width;

  Float* operator[](int64_t row) const { return data + row * width; }
  Rows slice(int64_t first, int64_t most) const { return {(*this)[first], std::min(most, count - first), width}; }
};
using Input = Rows<const float>;
using Output = Rows<float>;

struct Strip {
  Floats half[2];
};

// Writes as much of a strip as lies within the row.
INLINE void store_strip(const Output& out, int64_t row, int64_t column, const Strip& values) {
  if (column + kStrip <= out.width) std::memcpy(out[row] + column, &values, sizeof values);
  else std::memcpy(out[row] + column, &values, sizeof(float) * (out.width - column));
}

// The size of near-equal parts of `count` rows: at most `most`, and a multiple of `unit`.
inline int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  return ceil_div(ceil_div(count, ceil_div(count, most)), unit) * unit;
}

// Calls `body` with a count from 1 to kMost as a compile-time constant.
template <int kMost, class Body>
INLINE void with_constant(int64_t count, Body body) {
  if (count >= kMost) body(std::integral_constant<int, kMost>{});
  else if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

}  // namespace tljax
