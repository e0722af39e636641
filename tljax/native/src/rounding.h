// The quantizer's inner loop for evenly or unevenly spaced levels. Arrays end with an axis over a matrix's rows, and
// each lane takes one row. It uses one thread, since the quantizer gives each of its own threads some rows.
#pragma once

#include <algorithm>
#include <limits>

#include "simd.h"

namespace tljax::rounding {

constexpr int kLargestGroup = 32;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Some rows of arrays [..., rows].
struct Lanes {
  int64_t first, rows;

  INLINE Floats get(const float* array, int64_t index) const {
    const float* from = array + index * rows + first;
    if (first + kLanes <= rows) return load_floats(from);
    Floats values{};
    std::memcpy(&values, from, sizeof(float) * (rows - first));
    return values;
  }

  INLINE void put(float* array, int64_t index, Floats values) const {
    float* to = array + index * rows + first;
    if (first + kLanes <= rows) return store(to, values);
    std::memcpy(to, &values, sizeof(float) * (rows - first));
  }
};

INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

struct Levels {
  const float* values;  // in rising order
  int64_t count;

  INLINE Floats nearest(Floats x) const {
    const float low = values[0], high = values[count - 1];
    if (high - low == count - 1) {
      constexpr float kWhole = 3 << 22;  // Adding it leaves no bits for a fraction.
      return lesser(x > low ? x : splat(low), splat(high)) + kWhole - kWhole;
    }
    Floats level = splat(low);
    for (int64_t i = 1; i < count; ++i) level = x + x >= values[i - 1] + values[i] ? splat(values[i]) : level;
    return level;
  }
};

// Rounds a group x [size] under each line [lines], feeding misses forward by any `carry` [size, size].
// Gives the levels [size] of the cheapest line, and its index.
inline void best_line(Lanes lanes, const float* x, int64_t size, const float* scales, const float* minimums,
                      int64_t lines, const float* carry, const float* weights, Levels levels, float* found, float* index) {
  // A line's columns wait for each other, so several lines go side by side.
  constexpr int kAtOnce = 4;
  Floats least = splat(kInfinity), chosen{}, best[kLargestGroup] = {};
  for (int64_t first = 0; first < lines; first += kAtOnce) {
    Floats scale[kAtOnce], inverse[kAtOnce], minimum[kAtOnce], cost[kAtOnce] = {};
    Floats misses[kLargestGroup][kAtOnce], own[kLargestGroup][kAtOnce];
    UNROLLED for (int c = 0; c < kAtOnce; ++c) {
      const int64_t line = std::min(first + c, lines - 1);
      scale[c] = lanes.get(scales, line), inverse[c] = 1 / scale[c], minimum[c] = lanes.get(minimums, line);
    }
    for (int64_t j = 0; j < size; ++j) {
      const Floats value = lanes.get(x, j);
      Floats place[kAtOnce];
      UNROLLED for (int c = 0; c < kAtOnce; ++c) place[c] = (value + minimum[c]) * inverse[c];
      for (int64_t i = 0; carry && i < j; ++i) {
        UNROLLED for (int c = 0; c < kAtOnce; ++c) place[c] = fma(splat(carry[j * size + i]), misses[i][c], place[c]);
      }
      UNROLLED for (int c = 0; c < kAtOnce; ++c) {
        own[j][c] = levels.nearest(place[c]), misses[j][c] = place[c] - own[j][c];
        cost[c] = fma(misses[j][c] * weights[j], misses[j][c], cost[c]);
      }
    }
    UNROLLED for (int c = 0; c < kAtOnce; ++c) {
      const Floats total = cost[c] * scale[c] * scale[c];
      const Ints better = total < least;
      least = better ? total : least, chosen = better ? splat(float(first + c)) : chosen;
      for (int64_t j = 0; j < size; ++j) best[j] = better ? own[j][c] : best[j];
    }
  }
  for (int64_t j = 0; j < size; ++j) lanes.put(found, j, best[j]);
  lanes.put(index, 0, chosen);
}

}  // namespace tljax::rounding

#pragma GCC visibility push(default)

// Tells whether it takes arrays of these sizes.
extern "C" bool tljax_best_line(const float* x, int64_t size, int64_t rows, const float* scales, const float* minimums,
                                int64_t lines, const float* carry, const float* weights, const float* levels,
                                int64_t level_count, float* found, float* index) {
  using namespace tljax::rounding;
  if (size > kLargestGroup || lines < 1 || level_count < 2) return false;
  for (int64_t first = 0; first < rows; first += tljax::kLanes) {
    best_line({first, rows}, x, size, scales, minimums, lines, carry, weights, {levels, level_count}, found, index);
  }
  return true;
}

#pragma GCC visibility pop
