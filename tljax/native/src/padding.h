// Padding is rows of zeros, whose products are zero too. Leaving them out makes it free.
#pragma once

#include <vector>

#include "matrix.h"
#include "scratch.h"

namespace tljax {

class Unpadded {
 public:
  explicit Unpadded(const Input& x) : real(x), total_(x.count) {
    for (int64_t row = 0; row < x.count; ++row) {
      if (!std::all_of(x[row], x[row + 1], [](float value) { return value == 0; })) rows_.push_back(row);
    }
    real.count = rows_.size();
    if (rows_.empty() || rows_.back() == real.count - 1) return;
    float* gathered = gather_scratch().get<float>(real.count * x.width);
    for (int64_t i = 0; i < real.count; ++i) std::copy_n(x[rows_[i]], x.width, gathered + i * x.width);
    real.data = gathered;
  }

  // Moves results from the top of `out` to their own rows, and writes zeros between them.
  void spread(const Output& out) const {
    for (int64_t row = total_ - 1, i = real.count - 1; row > i; --row) {
      if (i >= 0 && rows_[i] == row) std::copy_n(out[i--], out.width, out[row]);
      else std::fill_n(out[row], out.width, 0.f);
    }
  }

  Input real;

 private:
  int64_t total_;
  std::vector<int64_t> rows_;
};

}  // namespace tljax
