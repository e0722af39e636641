// The innermost loop of every float32 product.
#pragma once

#include "matrix.h"

namespace tljax {

// As many rows as the registers hold sums for.
constexpr int kFloatRows = kLanes == 16 ? 12 : 6;

// Memory to bring into cache during a product, `step` bytes for each unit of depth.
struct Upcoming {
  const void* start;
  int step;
};

// sums[r] += a[r, :depth] @ b[:depth, :kStrip], for R rows. The strides are those of a's and b's rows.
template <int R, class Element>
INLINE void multiply_add(const float* a, int64_t a_stride, const Element* b, int64_t b_stride, int depth,
                         Upcoming upcoming, Strip* sums) {
  Floats left[R] = {}, right[R] = {};
  uintptr_t ahead = uintptr_t(upcoming.start);
  _Pragma("GCC unroll 2") for (int i = 0; i < depth; ++i, b += b_stride, ahead += upcoming.step) {
    __builtin_prefetch((const void*)ahead);
    const Floats b_left = load_floats(b), b_right = load_floats(b + kLanes);
    UNROLLED for (int r = 0; r < R; ++r) {
      const Floats value = splat(a[r * a_stride + i]);
      left[r] = fma(value, b_left, left[r]);
      right[r] = fma(value, b_right, right[r]);
    }
  }
  UNROLLED for (int r = 0; r < R; ++r) sums[r].half[0] += left[r], sums[r].half[1] += right[r];
}

}  // namespace tljax
