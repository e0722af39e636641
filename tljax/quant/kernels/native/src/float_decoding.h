// Weights as float32: decoded a span at a time, or multiplied on the fly by a single row.
#pragma once

#include "formats.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

template <class F>
INLINE Floats code_value(Words codes, int byte) {
  return to_floats(F::kSigned ? signed_byte(codes, byte) : unsigned_byte(codes, byte));
}

// Decodes one span of the i-th set of kLanes rows. Value j goes to panel[j].half[i % 2].
using SpanDecoder = void (*)(const Weights& w, int64_t i, int64_t span, Strip* panel);

template <class F>
void decode_span(const Weights& w, int64_t i, int64_t span, Strip* __restrict panel) {
  const uint32_t* rows = w.lanes(i);
  const int half = i % 2, blocks = ceil_div(std::min<int64_t>(kSpan, w.k - span * kSpan), F::kValues);
  for (int b = 0; b < blocks; ++b, panel += F::kValues) {
    const F block(rows, span * (kSpan / F::kValues) + b);
    prefetch_weights(block, half);
    if constexpr (F::kFloat) {
      UNROLLED for (int j = 0; j < F::kValues; ++j) panel[j].half[half] = block.value(j);
    } else {
      Words codes[F::kValues / 4];
      Floats steps[kGroups<F>], bases[kGroups<F>];
      UNROLLED for (int j = 0; j < F::kValues / 4; ++j) codes[j] = block.codes(j);
      UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
        steps[g] = code_step(block, g);
        if constexpr (F::kBiased) bases[g] = block.bias(g);
        else bases[g] = steps[g] * float(-F::kOffset);
      }
      ROLLED for (int g = 0; g < kGroups<F>; ++g) {
        UNROLLED for (int j = 0; j < F::kGroup; ++j) {
          const Floats code = code_value<F>(codes[g * (F::kGroup / 4) + j / 4], j % 4);
          panel[g * F::kGroup + j].half[half] = fma(code, steps[g], bases[g]);
        }
      }
    }
  }
}

// Scales and biases are applied once a group, for which `sums` holds each group's sum of x.
template <class F>
INLINE Floats add_row_times_block(const F& block, const float* x, const float* sums, Floats total) {
  UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
    Floats dots[4];
    UNROLLED for (int j = 0; j < F::kGroup / 4; ++j) {
      const Words codes = block.codes(g * (F::kGroup / 4) + j);
      UNROLLED for (int b = 0; b < 4; ++b) {
        const Floats code = code_value<F>(codes, b), value = splat(x[g * F::kGroup + 4 * j + b]);
        if (j > 0) dots[b] = fma(code, value, dots[b]);
        else if (b == 0 && F::kOffset) dots[b] = fma(code, value, splat(sums[g]));
        else dots[b] = code * value;
        pin(dots[b]);
      }
    }
    total = fma(code_step(block, g), (dots[0] + dots[1]) + (dots[2] + dots[3]), total);
    if constexpr (F::kBiased) total = fma(block.bias(g), splat(sums[g]), total);
    pin(total);
  }
  return total;
}

template <class F>
Strip float_row_times_strip(const float* x, const float* sums, const Weights& w, int64_t strip) {
  const uint32_t* rows[2] = {w.lanes(2 * strip), w.lanes(2 * strip + 1)};
  Strip totals{};
  if constexpr (F::kFloat) {
    // Summing span by span keeps the rounding error of a long row small.
    for (int64_t first = 0; first < w.k; first += kSpan) {
      Floats parts[2][F::kValues] = {};
      for (int64_t i = first; i < std::min(w.k, first + kSpan); i += F::kValues) {
        UNROLLED for (int half = 0; half < 2; ++half) {
          const F block(rows[half], i / F::kValues);
          if (half == 0 || kLanes == kTileRows) prefetch_weights(block, 0);
          UNROLLED for (int j = 0; j < F::kValues; ++j) {
            if (i + j < w.k) parts[half][j] = fma(block.value(j), splat(x[i + j]), parts[half][j]);
          }
        }
      }
      for (int i = 0; i < 2 * F::kValues; ++i) totals.half[i % 2] += parts[i % 2][i / 2];
    }
  } else {
    for (int64_t b = 0; b < w.k / F::kValues; ++b) {
      ROLLED for (int half = 0; half < 2; ++half) {
        const F block(rows[half], b);
        prefetch_weights(block, half);
        totals.half[half] = add_row_times_block(block, x + b * F::kValues, sums + b * kGroups<F>, totals.half[half]);
      }
    }
  }
  return totals;
}

template <class F>
void float_forward_one_row(const float* x, const Weights& w, const Output& out) {
  float* sums = shared_scratch().get<float>(w.k / F::kGroup);
  if constexpr (F::kBiased || F::kOffset) {
    for (int64_t g = 0; g < w.k / F::kGroup; ++g) {
      float sum = 0;
      for (int i = 0; i < F::kGroup; ++i) sum += x[g * F::kGroup + i];
      sums[g] = F::kBiased ? sum : -F::kOffset * sum;
    }
  }
  parallel_for(w.strips(), w.n * w.k, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      store_strip(out, 0, strip * kStrip, float_row_times_strip<F>(x, sums, w, strip));
    }
  });
}

}  // namespace tljax
