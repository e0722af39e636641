// The gated delta rule, token by token. The columns of a state do not interact, so a band of them stays in
// the first-level cache for the whole sequence.
#pragma once

#include <cmath>

#include "band.h"
#include "matrix.h"
#include "pool.h"
#include "rows.h"
#include "scratch.h"

namespace tljax {

struct DeltaRule {
  int64_t batch, length, heads, key_dim, value_dim;
  const float *q, *k, *v;         // [batch, length, heads, key_dim or value_dim]
  const float *log_decay, *beta;  // [batch, length, heads]
  float* state;                   // [batch, heads, key_dim, value_dim], updated in place
  float* out;                     // like v

  void run() const {
    parallel_for(batch * heads, 4 * batch * length * heads * key_dim * value_dim, [&](int64_t begin, int64_t end) {
      for (int64_t stream = begin; stream < end; ++stream) {
        for (int64_t column = 0; column < value_dim; column += Band::kWidth) run_band(stream, column);
      }
    });
  }

 private:
  void run_band(int64_t stream, int64_t column) const {
    const int64_t width = std::min<int64_t>(Band::kWidth, value_dim - column);
    float* own = state + stream * key_dim * value_dim + column;
    Band* rows = thread_scratch().get<Band>(key_dim);
    if (width < Band::kWidth) std::fill_n(rows, key_dim, Band{});
    for (int64_t i = 0; i < key_dim; ++i) {
      // The bands of one head together ask for all of the next, in order.
      const uintptr_t next = uintptr_t(own - column + key_dim * (value_dim + column) + i * Band::kWidth);
      for (size_t line = 0; line < sizeof(Band); line += 64) __builtin_prefetch((const void*)(next + line));
      Band::copy(rows + i, own + i * value_dim, width);
    }
    for (int64_t t = 0; t < length; ++t) {
      const int64_t token = (stream / heads * length + t) * heads + stream % heads;
      Band value{};
      Band::copy(&value, v + token * value_dim + column, width);
      const Band result = step(rows, token, value);
      Band::copy(out + token * value_dim + column, &result, width);
    }
    for (int64_t i = 0; i < key_dim; ++i) Band::copy(own + i * value_dim, rows + i, width);
  }

  INLINE Band step(Band* __restrict rows, int64_t token, const Band& value) const {
    const float *query = q + token * key_dim, *key = k + token * key_dim;
    // Reading with the key and the query at once gives eight independent sums.
    Band by_key{}, by_query{}, delta;
    for (int64_t i = 0; i < key_dim; ++i) {
      UNROLLED for (int j = 0; j < Band::kVectors; ++j) {
        by_key.part[j] = fma(rows[i].part[j], splat(key[i]), by_key.part[j]);
        by_query.part[j] = fma(rows[i].part[j], splat(query[i]), by_query.part[j]);
      }
    }
    const float decay = std::exp(log_decay[token]), overlap = dot(query, key, key_dim);
    UNROLLED for (int j = 0; j < Band::kVectors; ++j) {
      delta.part[j] = (value.part[j] - by_key.part[j] * decay) * beta[token];
      by_query.part[j] = by_query.part[j] * decay + delta.part[j] * overlap;
    }
    if (decay == 1 && beta[token] == 0) return by_query;  // as for padding
    for (int64_t i = 0; i < key_dim; ++i) {
      const Floats own_key = splat(key[i]);
      UNROLLED for (int j = 0; j < Band::kVectors; ++j) {
        rows[i].part[j] = fma(own_key, delta.part[j], rows[i].part[j] * decay);
      }
    }
    return by_query;
  }
};

}  // namespace tljax
