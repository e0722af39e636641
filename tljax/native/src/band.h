// The columns of a recurrent state that are updated together.
#pragma once

#include "vectors.h"

namespace tljax {

struct Band {
  static constexpr int kVectors = 4, kWidth = kVectors * kLanes;
  Floats part[kVectors];

  // The last band of a state may be narrower.
  static INLINE void copy(void* to, const void* from, int64_t width) {
    if (width == kWidth) std::memcpy(to, from, sizeof(Band));
    else std::memcpy(to, from, sizeof(float) * width);
  }
};

}  // namespace tljax
