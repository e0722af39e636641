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

// sums[r] += a[r, :depth] @ b[:depth, :kStrip], for R rows. The strides are those of a's and b's rows, and
// kStep is that of a's columns. `upcoming` is null where the operands are in cache.
template <int R, int kStep = 1, class Element, class Hint = Upcoming>
INLINE void multiply_add(const float* a, int64_t a_stride, const Element* b, int64_t b_stride, int depth,
                         [[maybe_unused]] Hint upcoming, Strip* sums) {
  Floats left[R] = {}, right[R] = {};
  _Pragma("GCC unroll 2") for (int i = 0; i < depth; ++i, b += b_stride) {
    if constexpr (std::is_same_v<Hint, Upcoming>) {
      __builtin_prefetch((const void*)(uintptr_t(upcoming.start) + int64_t{i} * upcoming.step));
    }
    const Floats b_left = load_floats(b), b_right = load_floats(b + kLanes);
    UNROLLED for (int r = 0; r < R; ++r) {
      const Floats value = splat(a[r * a_stride + int64_t{i} * kStep]);
      left[r] = fma(value, b_left, left[r]);
      right[r] = fma(value, b_right, right[r]);
    }
  }
  UNROLLED for (int r = 0; r < R; ++r) sums[r].half[0] += left[r], sums[r].half[1] += right[r];
}

}  // namespace tljax
