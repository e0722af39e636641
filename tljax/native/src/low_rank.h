// y += narrow @ wide, in place. XLA would write the product out, and keep both terms for a backward pass.
#pragma once

#include "matrix.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

// `wide` has as many rows as `narrow` has columns.
inline void add_low_rank(const Input& narrow, const float* wide, const Output& y) {
  constexpr int kBand = 16 * kStrip, kRows = 64;
  const int64_t rank = narrow.width, bands = ceil_div(y.width, kBand), blocks = ceil_div(y.count, kRows);
  parallel_for(blocks * bands, y.count * y.width * rank, [&](int64_t begin, int64_t end) {
    // Rows of `wide` often lie a power of two apart, and would compete for one cache set.
    float* band = thread_scratch().get<float>(rank * kBand);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % bands * kBand, width = std::min<int64_t>(kBand, y.width - first);
      for (int64_t i = 0; i < rank; ++i) {
        std::fill(std::copy_n(wide + i * y.width + first, width, band + i * kBand), band + (i + 1) * kBand, 0.f);
      }
      for (int64_t row = task / bands * kRows; row < std::min(y.count, (task / bands + 1) * kRows); ++row) {
        for (int64_t j = 0; j < width; j += 8 * kLanes) {
          Floats sums[8] = {};
          for (int64_t i = 0; i < rank; ++i) {
            const Floats value = splat(narrow[row][i]);
            UNROLLED for (int v = 0; v < 8; ++v) {
              sums[v] = fma(value, load_floats(band + i * kBand + j + v * kLanes), sums[v]);
            }
          }
          float* to = y[row] + first + j;
          if (j + 8 * kLanes <= width) {
            UNROLLED for (int v = 0; v < 8; ++v) store(to + v * kLanes, load_floats(to + v * kLanes) + sums[v]);
          } else {
            float rest[8 * kLanes];
            UNROLLED for (int v = 0; v < 8; ++v) store(rest + v * kLanes, sums[v]);
            for (int64_t i = 0; i < width - j; ++i) to[i] += rest[i];
          }
        }
      }
    }
  });
}

}  // namespace tljax
