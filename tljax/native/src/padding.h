// Padding is rows of zeros, whose products are zero too. Leaving them out makes it free.
#pragma once

#include <vector>

#include "matrix.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

class Unpadded {
 public:
  explicit Unpadded(const Input& x) : real(x), total_(x.count) {
    for (int64_t row = 0; row < x.count; ++row) {
      if (!is_zero(x[row], x.width)) rows_.push_back(row);
    }
    real.count = rows_.size();
    if (rows_.empty() || rows_.back() == real.count - 1) return;
    float* gathered = gather_scratch().get<float>(real.count * x.width);
    parallel_for(real.count, real.count * x.width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) std::copy_n(x[rows_[i]], x.width, gathered + i * x.width);
    });
    real.data = gathered;
  }

  // Moves results from the top of `out` to their own rows, and writes zeros between them.
  void spread(const Output& out) const {
    if (real.count == total_ || !out.width) return;
    // Rows move in order, so threads share the columns, in whole cache lines.
    const int64_t step = ceil_div(out.width, 16 * Pool::get().threads) * 16;
    parallel_for(ceil_div(out.width, step), total_ * out.width, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * step, size = std::min(end * step, out.width) - first;
      for (int64_t row = total_ - 1, i = real.count - 1; row > i; --row) {
        if (i >= 0 && rows_[i] == row) std::copy_n(out[i--] + first, size, out[row] + first);
        else std::fill_n(out[row] + first, size, 0.f);
      }
    });
  }

  Input real;

 private:
  // A real row nearly always shows in its first value. The rest are read with no branch, and so as vectors.
  static bool is_zero(const float* row, int64_t width) {
    if (row[0] != 0) return false;
    int32_t any = 0;
    for (int64_t i = 0; i < width; ++i) any |= row[i] != 0;
    return !any;
  }

  int64_t total_;
  std::vector<int64_t> rows_;
};

}  // namespace tljax
