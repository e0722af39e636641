// The causal depthwise convolution. XLA reads the taps with a stride, and repeats the sum for each consumer.
#pragma once

#include "pool.h"
#include "scratch.h"

namespace tljax {

struct CausalConvolution {
  int64_t batch, length, channels, size;
  const float* x;        // [batch, length, channels]
  const float* weight;   // [batch, channels, size]
  const float* history;  // [batch, size - 1, channels]
  float* out;            // like x

  void run() const {
    const int64_t bands = (channels + kBand - 1) / kBand;
    each_alone(batch * bands, 4 * batch * length * channels * size,
               [&](int64_t task) { run_band(task / bands, task % bands * kBand); });
  }

 private:
  static constexpr int64_t kBand = 512;

  void run_band(int64_t b, int64_t first) const {
    const int64_t width = std::min(kBand, channels - first);
    float* taps = thread_scratch().get<float>(size * kBand);
    for (int64_t j = 0; j < size; ++j) {
      for (int64_t c = 0; c < width; ++c) taps[j * kBand + c] = weight[(b * channels + first + c) * size + j];
    }
    for (int64_t t = 0; t < length; ++t) {
      float* __restrict sums = out + (b * length + t) * channels + first;
      std::fill_n(sums, width, 0.f);
      for (int64_t j = 0; j < size; ++j) {
        const int64_t at = t + j - (size - 1);
        const float* row = at < 0 ? history + (b * (size - 1) + t + j) * channels : x + (b * length + at) * channels;
        for (int64_t c = 0; c < width; ++c) sums[c] += taps[j * kBand + c] * row[first + c];
      }
    }
  }
};

}  // namespace tljax
