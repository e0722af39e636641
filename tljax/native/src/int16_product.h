// g @ w with both rounded to 16 bits, which x86 multiplies faster than floats.
//
// The sum runs across weight rows, whose scales differ, so a piece of rows is decoded and rounded again with a
// scale for each column. Lanes hold rows of g, so that the weights need no transposing. Sums within a piece are
// exact, and a row's result depends neither on the other rows nor on the threads.
#pragma once

#include <numeric>

#include "dots.h"
#include "float_decoding.h"
#include "microkernel.h"

#ifdef X86

namespace tljax {

// A piece's sum of products just fits in 32 bits.
constexpr int kPiece = 256, kGradientLevels = 4095, kWeightLevels = 2047;
constexpr int kStripsInPiece = kPiece / kStrip;

// Without VNNI the multipliers are the limit, and Winograd's inner product trades half of their work for additions:
// w0 g0 + w1 g1 = (w0 + g1)(w1 + g0) - w0 w1 - g0 g1. Sums wrap on the way, and end exact.
constexpr bool kWinograd = !kWideDots;
constexpr int kShortColumns = kWinograd ? 4 : kFloatRows;

INLINE Words add_shorts(Words a, Words b) { return Words(UShorts(a) + UShorts(b)); }

// kPiece values as shorts. A word holds the same lane of both halves of a strip.
struct RoundedPiece {
  Words pairs[kStripsInPiece];

  // Gives the scale. The strips lie `stride` apart.
  INLINE float round(const Strip* strips, int64_t stride, int count, int levels) {
    // Compared as integers, a NaN is the largest magnitude, so it reaches the result through the scale.
    const auto larger = [](Ints a, Ints b) INLINE_LAMBDA { return a > b ? a : b; };
    Ints peaks{};
    for (int s = 0; s < count; ++s) {
      const Floats* halves = strips[s * stride].half;
      peaks = larger(peaks, larger(Ints(halves[0]) & 0x7fffffff, Ints(halves[1]) & 0x7fffffff));
    }
    const int32_t peak = largest_lane(peaks);
    const float largest = load<float>(&peak);
    const Floats inverse = splat(levels / std::max(largest, 1e-34f));
    for (int s = 0; s < count; ++s) {
      const Floats* halves = strips[s * stride].half;
      // The addition leaves the nearest integer in the low bits.
      const Words low = Words(fma(halves[0], inverse, splat(0x1.8p23f)));
      pairs[s] = (low & 0xffff) | Words(fma(halves[1], inverse, splat(0x1.8p23f))) << 16;
    }
    return std::max(largest, 1e-34f) / levels;
  }

  // Minus the sum of each even word times the next: what Winograd's form adds to any product with this piece.
  INLINE uint32_t correction(int count) const {
    if constexpr (!kWinograd) return 0;
    Ints products{};
    for (int s = 0; s < count; ++s) products = add_short_products(products, pairs[s], Words(Longs(pairs[s]) >> 32));
    uint32_t sum = 0;
    UNROLLED for (int lane = 0; lane < kLanes; lane += 2) sum -= products[lane];
    return sum;
  }
};

// One piece of kStrip rows of g, a row to a lane.
struct GradientPanel {
  Words pairs[kPiece / 2][2];
  Floats scales[2];
  Words corrections[2];

  void round(const Input& g, int64_t first_row, int64_t first_column) {
    const int64_t depth = std::min<int64_t>(kPiece, g.width - first_column), strips = ceil_div(depth, kStrip);
    for (int half = 0; half < 2; ++half) {
      RoundedPiece rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t row = first_row + half * kLanes + lane, present = row < g.count ? depth : 0;
        Strip values[kStripsInPiece];
        float* floats = reinterpret_cast<float*>(values);
        if (present) std::copy_n(g[row] + first_column, present, floats);
        std::fill(floats + present, floats + strips * kStrip, 0.f);
        scales[half][lane] = rows[lane].round(values, 1, strips, kGradientLevels);
        corrections[half][lane] = rows[lane].correction(strips);
      }
      for (int s = 0; s < strips; ++s) {
        Floats square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = Floats(rows[i].pairs[s]);
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) pairs[s * kLanes + i][half] = Words(square[i]);
      }
    }
  }
};

// A piece of weight rows in one span, column by column.
struct WeightPanel {
  RoundedPiece columns[kSpan];
  float scales[kSpan];
  uint32_t corrections[kSpan];
  // The padding keeps a column's strips from competing for one cache set.
  Strip decoded[kStripsInPiece][kSpan + 1];

  void round(const Weights& w, SpanDecoder decode, int64_t piece, int64_t span, int strips, int width) {
    for (int s = 0; s < strips; ++s) decode(w, piece * kStripsInPiece + s, span, decoded[s]);
    // What lies past the last row must not reach a scale.
    if (const int64_t real = w.n - piece * kPiece - (strips - 1) * kStrip; real < kStrip) {
      for (int j = 0; j < width; ++j) {
        std::fill_n(reinterpret_cast<float*>(&decoded[strips - 1][j]) + real, kStrip - real, 0.f);
      }
    }
    for (int j = 0; j < width; ++j) {
      scales[j] = columns[j].round(&decoded[0][j], kSpan + 1, strips, kWeightLevels);
      corrections[j] = columns[j].correction(strips);
    }
  }

  // sums[r] += column first + r times g, for R columns and kHalves vectors of rows.
  template <int R, int kHalves>
  INLINE void multiply(int first, const GradientPanel& g, int pairs, Strip* sums) const {
    Ints dots[R][kHalves] = {};
    const uint32_t* words = reinterpret_cast<const uint32_t*>(columns + first);
    UNROLLED for (int i = 0; kWinograd && i < R * kHalves; ++i) {
      dots[i / kHalves][i % kHalves] = Ints(g.corrections[i % kHalves] + corrections[first + i / kHalves]);
    }
    ROLLED for (int i = 0; i < pairs; i += 1 + kWinograd) {
      Words rows[kHalves], next_rows[kHalves];
      UNROLLED for (int v = 0; v < kHalves; ++v) rows[v] = g.pairs[i][v], next_rows[v] = g.pairs[i + kWinograd][v];
      UNROLLED for (int r = 0; r < R; ++r) {
        const Words pair = splat(words[r * (kPiece / 2) + i]), next = splat(words[r * (kPiece / 2) + i + kWinograd]);
        UNROLLED for (int v = 0; v < kHalves; ++v) {
          dots[r][v] = kWinograd ? add_short_products(dots[r][v], add_shorts(pair, next_rows[v]), add_shorts(next, rows[v]))
                                 : add_short_products(dots[r][v], pair, rows[v]);
          pin(dots[r][v]);
        }
      }
    }
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < kHalves; ++v) {
        sums[r].half[v] = fma(to_floats(dots[r][v]) * scales[first + r], g.scales[v], sums[r].half[v]);
      }
    }
  }

  template <int kHalves>
  __attribute__((noinline)) void multiply(int width, const GradientPanel& g, int pairs, Strip* sums) const {
    for (int j = 0; j < width; j += kShortColumns) {
      with_constant<kShortColumns>(width - j,
                                   [&](auto r) INLINE_LAMBDA { multiply<r(), kHalves>(j, g, pairs, sums + j); });
    }
  }
};

// Writes the sums of kStrip rows, which lie column by column.
inline void store_transposed(const Strip* sums, int width, const Output& out, int64_t first_row, int64_t first_column) {
  for (int j = 0; j < width; j += kLanes) {
    for (int half = 0; half < 2; ++half) {
      Floats square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = sums[j + i].half[half];
      transpose(square);
      for (int64_t i = 0, row = first_row + half * kLanes; i < kLanes && row < out.count; ++i, ++row) {
        if (j + kLanes <= width) store(out[row] + first_column + j, square[i]);
        else std::memcpy(out[row] + first_column + j, square + i, sizeof(float) * (width - j));
      }
    }
  }
}

inline void int16_backward(const Input& g, const Weights& w, SpanDecoder decode, const Output& out) {
  const int64_t pieces = ceil_div(w.n, kPiece), spans = ceil_div(w.k, kSpan), panels = ceil_div(g.count, kStrip);
  GradientPanel* rounded = shared_scratch().get<GradientPanel>(pieces * panels);
  parallel_for(panels * pieces, 16 * g.count * g.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      rounded[i % pieces * panels + i / pieces].round(g, i / pieces * kStrip, i % pieces * kPiece);
    }
  });
  // Each block of rows rounds the weights again, so there are only as many as cache and idle threads call for.
  const int64_t threads = working_alone ? 1 : Pool::get().threads;
  const int64_t shares = spans >= 4 * threads ? 1 : threads / std::gcd(spans, threads);
  const int64_t block = even_part(panels, std::min<int64_t>(512 / kStrip, ceil_div(panels, shares)), 1);
  const int64_t blocks = ceil_div(panels, block);
  parallel_for(spans * blocks, g.count * w.n * w.k, [&](int64_t begin, int64_t end) {
    Strip* sums = thread_scratch().get<Strip>(block * kSpan + ceil_div(sizeof(WeightPanel), sizeof(Strip)));
    WeightPanel& weights = *reinterpret_cast<WeightPanel*>(sums + block * kSpan);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t span = task / blocks, first = task % blocks * block, count = std::min(block, panels - first);
      const int width = std::min<int64_t>(kSpan, w.k - span * kSpan);
      std::fill_n(sums, count * kSpan, Strip{});
      for (int64_t piece = 0; piece < pieces; ++piece) {
        const int strips = ceil_div(std::min<int64_t>(kPiece, w.n - piece * kPiece), kStrip);
        weights.round(w, decode, piece, span, strips, width);
        for (int64_t i = 0; i < count; ++i) {
          const GradientPanel& panel = rounded[piece * panels + first + i];
          const bool fills_both = (first + i) * kStrip + kLanes < g.count;
          if (fills_both) weights.multiply<2>(width, panel, strips * kLanes, sums + i * kSpan);
          else weights.multiply<1>(width, panel, strips * kLanes, sums + i * kSpan);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        store_transposed(sums + i * kSpan, width, out, (first + i) * kStrip, span * kSpan);
      }
    }
  });
}

}  // namespace tljax

#endif
