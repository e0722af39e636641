// Sums along rows, in an order that is the same for any number of them. XLA's order changes with the array's
// size, and rounding to int8 turns a last bit's difference into another token.
#pragma once

#include <cmath>

#include "matrix.h"
#include "pool.h"

namespace tljax {

__attribute__((noinline)) inline float dot(const float* a, const float* b, int64_t size) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    UNROLLED for (int v = 0; v < 4; ++v) {
      sums[v] = fma(load_floats(a + i + v * kLanes), load_floats(b + i + v * kLanes), sums[v]);
    }
  }
  for (; i + kLanes <= size; i += kLanes) sums[0] = fma(load_floats(a + i), load_floats(b + i), sums[0]);
  const Floats lanes = sums[0] + sums[1] + (sums[2] + sums[3]);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  for (; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

inline void row_dots(const Input& a, const Input& b, float* out) {
  parallel_for(a.count, a.count * a.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) out[row] = dot(a[row], b[row], a.width);
  });
}

__attribute__((noinline)) inline float mean(const float* x, int64_t size) {
  Floats sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= size; i += 2 * kLanes) UNROLLED for (int v : {0, 1}) sums[v] += load_floats(x + i + v * kLanes);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[0][lane] + sums[1][lane];
  for (; i < size; ++i) sum += x[i];
  return sum / size;
}

// Each row, less its mean if `centered`, over its root mean square, with an `eps` for each.
inline void unit_rows(const Input& x, const float* eps, bool centered, const Output& out) {
  parallel_for(x.count, x.count * x.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* from = centered ? out[row] : x[row];
      if (centered) {
        const float middle = mean(x[row], x.width);
        std::transform(x[row], x[row + 1], out[row], [&](float value) { return value - middle; });
      }
      const float scale = 1 / std::sqrt(dot(from, from, x.width) / x.width + eps[row]);
      std::transform(from, from + x.width, out[row], [&](float value) { return value * scale; });
    }
  });
}

}  // namespace tljax
