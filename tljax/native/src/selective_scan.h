// Mamba 2's recurrence, token by token. The columns of a state do not interact, so a band of them stays in the
// first-level cache for the whole sequence.
#pragma once

#include <cmath>

#include "band.h"
#include "matrix.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

struct SelectiveScan {
  int64_t batch, length, heads, groups, size, dim;
  const float* x;               // [batch, length, heads, dim]
  const float *dt, *log_decay;  // [batch, length, heads]
  const float *b, *c;           // [batch, length, groups, size]
  float* state;                 // [batch, heads, size, dim], updated in place
  float* out;                   // like x

  void run() const {
    parallel_for(batch * heads, 3 * batch * length * heads * size * dim, [&](int64_t begin, int64_t end) {
      for (int64_t stream = begin; stream < end; ++stream) {
        for (int64_t column = 0; column < dim; column += Band::kWidth) run_band(stream, column);
      }
    });
  }

 private:
  static INLINE void prefetch(const float* array, int64_t offset) {
    for (size_t line = 0; line < sizeof(Band); line += 64) {
      __builtin_prefetch((const void*)(uintptr_t(array) + sizeof(float) * offset + line));
    }
  }

  void run_band(int64_t stream, int64_t column) const {
    const int64_t width = std::min<int64_t>(Band::kWidth, dim - column);
    float* own = state + stream * size * dim + column;
    if (length == 1 && width == Band::kWidth) return step<true>(own, dim, stream, 0, column, width);
    float* rows = thread_scratch().get<float>(size * Band::kWidth);
    if (width < Band::kWidth) std::fill_n(rows, size * Band::kWidth, 0.f);
    for (int64_t i = 0; i < size; ++i) Band::copy(rows + i * Band::kWidth, own + i * dim, width);
    for (int64_t t = 0; t < length; ++t) step<false>(rows, Band::kWidth, stream, t, column, width);
    for (int64_t i = 0; i < size; ++i) Band::copy(own + i * dim, rows + i * Band::kWidth, width);
  }

  // One token. With kStreaming the rows come from memory, and not from the cache.
  template <bool kStreaming>
  INLINE void step(float* __restrict rows, int64_t stride, int64_t stream, int64_t t, int64_t column,
                   int64_t width) const {
    const int64_t token = stream / heads * length + t, head = stream % heads, at = token * heads + head;
    const int64_t shared = (token * groups + head / (heads / groups)) * size, count = size;
    const float *key = b + shared, *query = c + shared;
    const Floats decay = splat(std::exp(log_decay[at]));
    prefetch(x, (at + 2 * heads) * dim + column);
    prefetch(out, (at + 2 * heads) * dim + column);
    Band write{}, sum{};
    Band::copy(&write, x + at * dim + column, width);
    UNROLLED for (int j = 0; j < Band::kVectors; ++j) write.part[j] *= dt[at];
    // The bands of one head together ask for all of the next, in order.
    [[maybe_unused]] const int64_t next = size * ((stream + 1) * dim + column);
    for (int64_t i = 0; i < count; ++i, rows += stride) {
      if constexpr (kStreaming) prefetch(state, next + i * Band::kWidth);
      const Floats own_key = splat(key[i]), own_query = splat(query[i]);
      UNROLLED for (int j = 0; j < Band::kVectors; ++j) {
        const Floats row = fma(own_key, write.part[j], load_floats(rows + j * kLanes) * decay);
        store(rows + j * kLanes, row);
        sum.part[j] = fma(own_query, row, sum.part[j]);
      }
    }
    const Band result = sum;
    Band::copy(out + at * dim + column, &result, width);
  }
};

}  // namespace tljax
