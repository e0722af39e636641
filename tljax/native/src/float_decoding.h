// Weights as float32: decoded a span at a time, or multiplied on the fly by a single row.
#pragma once

#include "formats.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

// Decodes one span of a strip. Value j goes to panel[j].
using SpanDecoder = void (*)(const Weights& w, int64_t strip, int64_t span, Strip* panel);

template <class F>
INLINE void decode_block(const F& block, int half, Strip* __restrict panel) {
  Words codes[F::kValues / 4];
  Floats steps[kGroups<F>], bases[kGroups<F>];
  if constexpr (!F::kLookedUp) {
    UNROLLED for (int j = 0; j < F::kValues / 4; ++j) codes[j] = block.codes(j);
  }
  UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
    steps[g] = code_step(block, g);
    if constexpr (F::kBiased) bases[g] = block.bias(g);
    else bases[g] = steps[g] * float(-F::kOffset);
  }
  ROLLED for (int g = 0; g < kGroups<F>; ++g) {
    UNROLLED for (int j = 0; j < F::kGroup; ++j) {
      const int word = g * (F::kGroup / 4) + j / 4;
      const Floats code = byte_value<F::kSigned>(F::kLookedUp ? block.codes(word) : codes[word], j % 4);
      panel[g * F::kGroup + j].half[half] = fma(code, steps[g], bases[g]);
    }
  }
}

template <class F>
void decode_span(const Weights& w, int64_t strip, int64_t span, Strip* __restrict panel) {
  const auto rows = w.halves(strip);
  const int blocks = ceil_div(std::min<int64_t>(kSpan, w.k - span * kSpan), F::kValues);
  for (int b = 0; b < blocks; ++b, panel += F::kValues) {
    const int64_t index = span * (kSpan / F::kValues) + b;
    const F left(w, rows[0], index), right(w, rows[1], index);
    prefetch_weights(left, right, 0, 1);
    if constexpr (F::kFloat) {
      UNROLLED for (int j = 0; j < F::kValues; ++j) panel[j] = {left.value(j), right.value(j)};
    } else {
      ROLLED for (int half = 0; half < 2; ++half) decode_block(half ? right : left, half, panel);
    }
  }
}

// Scales and biases are applied once a group, for which `sum` is the group's sum of x.
template <class F>
INLINE void add_row_times_group(const F (&blocks)[2], int g, const float* x, float sum, Strip& totals) {
  Floats dots[2][2];
  UNROLLED for (int j = 0; j < F::kGroup / 4; ++j) {
    const Words codes[2] = {blocks[0].codes(g * (F::kGroup / 4) + j), blocks[1].codes(g * (F::kGroup / 4) + j)};
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int byte = i / 2, v = i % 2;
      const Floats code = byte_value<F::kSigned>(codes[v], byte), value = splat(x[4 * j + byte]);
      Floats& dot = dots[v][byte % 2];
      if (j > 0 || byte > 1) dot = fma(code, value, dot);
      else if (byte == 0 && F::kOffset) dot = fma(code, value, splat(sum));
      else dot = code * value;
      pin(dot);
    }
  }
  UNROLLED for (int v = 0; v < 2; ++v) {
    totals.half[v] = fma(code_step(blocks[v], g), dots[v][0] + dots[v][1], totals.half[v]);
    if constexpr (F::kBiased) totals.half[v] = fma(blocks[v].bias(g), splat(sum), totals.half[v]);
    pin(totals.half[v]);
  }
}

template <class F>
Strip float_row_times_strip(const float* x, const float* sums, const Weights& w, int64_t strip) {
  const auto rows = w.halves(strip);
  Strip totals{};
  if constexpr (F::kFloat) {
    // The order is that of the product for many rows, so that a row's result is the same alone.
    for (int64_t first = 0; first < w.k; first += kSpan) {
      Floats parts[2] = {};
      for (int64_t i = first; i < std::min(w.k, first + kSpan); i += F::kValues) {
        const F blocks[2] = {F(w, rows[0], i / F::kValues), F(w, rows[1], i / F::kValues)};
        prefetch_weights(blocks[0], blocks[1], 0, 1);
        UNROLLED for (int j = 0; j < F::kValues; ++j) {
          const Floats value = splat(i + j < w.k ? x[i + j] : 0.f);
          UNROLLED for (int v = 0; v < 2; ++v) parts[v] = fma(value, blocks[v].value(j), parts[v]);
        }
      }
      UNROLLED for (int v = 0; v < 2; ++v) totals.half[v] += parts[v];
    }
  } else {
    for (int64_t b = 0; b < w.k / F::kValues; ++b) {
      const F blocks[2] = {F(w, rows[0], b), F(w, rows[1], b)};
      for_each_group(blocks[0], blocks[1], [&](int g) INLINE_LAMBDA {
        add_row_times_group(blocks, g, x, *sums++, totals);
        x += F::kGroup;
      });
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
