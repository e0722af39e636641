// x @ w.T with x rounded to int8. A row's result is the same whatever rows come with it.
#pragma once

#include "int8_rounding.h"

namespace tljax {

// A block read straight from the packed weights, for a single row of x.
template <class F>
struct PackedBlock {
  F block;

  INLINE Words codes(int j) const { return block.codes(j) ^ 0x01010101u * kLift<F>; }
  INLINE Floats d() const { return block.d(); }
  INLINE Scales scale(int g) const {
    if constexpr (kGroups<F> == 1) return Scales{} + 1;
    else return byte_scale<F::kSignedScales>(block.scales(g), F::scale_byte(g));
  }
  INLINE Floats bias(int g) const {
    if constexpr (kCentre<F> == F::kOffset) return block.bias(g);
    else return fma(code_step(block, g), splat(float(kCentre<F>)), block.bias(g));
  }
};

// A block unpacked into the first-level cache, once for many rows of x.
template <class F>
struct UnpackedBlock {
  Words all_codes[F::kValues / 4];
  Scales scales[kGroups<F>];
  Floats biases[F::kBiased ? kGroups<F> : 1], block_scale;

  INLINE void unpack_group(const PackedBlock<F>& from, int g) {
    constexpr int kWords = F::kGroup / 4;
    UNROLLED for (int i = 0; i < kWords; ++i) all_codes[g * kWords + i] = from.codes(g * kWords + i);
  }
  INLINE void unpack_scales(const PackedBlock<F>& from) {
    UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
      if constexpr (kGroups<F> > 1) scales[g] = from.scale(g);
      if constexpr (F::kBiased) biases[g] = from.bias(g);
    }
    block_scale = from.d();
  }
  INLINE Words codes(int j) const { return all_codes[j]; }
  INLINE Floats d() const { return block_scale; }
  INLINE Scales scale(int g) const { return kGroups<F> == 1 ? Scales{} + 1 : scales[g]; }
  INLINE Floats bias(int g) const { return biases[g]; }
};

// The products of one block, for R rows of x and a strip of weight rows.
template <class F, int R>
struct BlockProduct {
  const RoundedBlock<F>* x;
  Ints totals[R][2] = {};

  INLINE const RoundedBlock<F>& row(int r) const { return x[r * RoundedRows<F>::kBlocksInSpan]; }

  template <class Source>
  INLINE void add_group(const Source (&w)[2], int g) {
    constexpr int kRuns = F::kGroup / kSummed<F>;
    UNROLLED for (int i = 0; i < kRuns; ++i) add_run(w, g, g * kRuns + i);
  }

  // A run of group g whose products are summed before they are scaled.
  template <class Source>
  INLINE void add_run(const Source (&w)[2], int g, int run) {
    constexpr int kWords = kSummed<F> / 4;
    constexpr bool kSigned = F::kSigned && !kLift<F>;
    Dots dots[R][2];
    UNROLLED for (int i = 0; i < kWords; ++i) {
      const Words codes[2] = {w[0].codes(run * kWords + i), w[1].codes(run * kWords + i)};
      UNROLLED for (int r = 0; r < R; ++r) {
        const Words values = row(r).four_values(run * kWords + i);
        UNROLLED for (int v = 0; v < 2; ++v) {
          if constexpr (kSigned) {
            totals[r][v] += scale_pairs(multiply_signed_pairs(codes[v], values), w[v].scale(g));
            pin(totals[r][v]);
          } else {
            dots[r][v] = add_dots(i ? dots[r][v] : row(r).starting_dots(run), codes[v], values);
            pin(dots[r][v]);
          }
        }
      }
    }
    if constexpr (!kSigned) {
      UNROLLED for (int v = 0; v < 2; ++v) {
        const Scales scale = w[v].scale(g);
        UNROLLED for (int r = 0; r < R; ++r) {
          totals[r][v] += scale_dots(dots[r][v], scale);
          if constexpr (R == 1 || kSummed<F> < F::kGroup) pin(totals[r][v]);
        }
      }
    }
  }

  template <class Source>
  INLINE void finish(const Source (&w)[2], Strip* __restrict sums) {
    Floats results[R][2];
    UNROLLED for (int i = 0; i < 2 * R; ++i) {
      const int r = i / 2, v = i % 2;
      results[r][v] = fma(to_floats(totals[r][v]), w[v].d() * row(r).scale, sums[r].half[v]);
    }
    if constexpr (F::kBiased) {
      UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
        const Floats biases[2] = {w[0].bias(g), w[1].bias(g)};
        UNROLLED for (int i = 0; i < 2 * R; ++i) {
          results[i / 2][i % 2] = fma(biases[i % 2], splat(row(i / 2).sums[g]), results[i / 2][i % 2]);
          pin(results[i / 2][i % 2]);
        }
      }
    }
    UNROLLED for (int r = 0; r < R; ++r) sums[r] = {results[r][0], results[r][1]};
  }
};

template <class F>
Strip int8_row_times_strip(const RoundedBlock<F>* x, const Weights& w, int64_t strip) {
  const auto rows = w.halves(strip);
  Strip sums{};
  for (int64_t b = 0; b < w.k / F::kValues; ++b) {
    const PackedBlock<F> packed[2] = {{F(w, rows[0], b)}, {F(w, rows[1], b)}};
    BlockProduct<F, 1> product{x + b};
    for_each_group(packed[0].block, packed[1].block, [&](int g) INLINE_LAMBDA { product.add_group(packed, g); });
    product.finish(packed, &sums);
  }
  return sums;
}

template <class F, int R>
__attribute__((noinline)) void add_unpacked(const UnpackedBlock<F> (*w)[2], int blocks, const RoundedBlock<F>* x,
                                            Strip* sums) {
  ROLLED for (int b = 0; b < (kGroups<F> > 1 ? 1 : blocks); ++b) {
    BlockProduct<F, R> product{x + b};
    ROLLED for (int g = 0; g < kGroups<F>; ++g) product.add_group(w[b], g);
    product.finish(w[b], sums);
  }
}

constexpr int kInt8Rows = 4, kInt8RowBlock = 128;

template <class F>
void int8_rows_times_strip(const RoundedRows<F>& x, const Weights& w, int64_t strip, const Output& out) {
  constexpr int kBlocksInSpan = RoundedRows<F>::kBlocksInSpan;
  const auto rows = w.halves(strip);
  UnpackedBlock<F> unpacked[kBlocksInSpan][2];
  Strip sums[kInt8RowBlock];
  std::fill_n(sums, x.count, Strip{});
  for (int64_t span = 0; span * kSpan < w.k; ++span) {
    const int blocks = std::min<int64_t>(kSpan, w.k - span * kSpan) / F::kValues;
    ROLLED for (int b = 0; b < blocks; ++b) {
      const int64_t index = span * kBlocksInSpan + b;
      const PackedBlock<F> packed[2] = {{F(w, rows[0], index)}, {F(w, rows[1], index)}};
      for_each_group(packed[0].block, packed[1].block, [&](int g) INLINE_LAMBDA {
        UNROLLED for (int v = 0; v < 2; ++v) unpacked[b][v].unpack_group(packed[v], g);
      });
      UNROLLED for (int v = 0; v < 2; ++v) unpacked[b][v].unpack_scales(packed[v]);
    }
    for (int64_t row = 0; row < x.count; row += kInt8Rows) {
      with_constant<kInt8Rows>(x.count - row, [&](auto r) {
        add_unpacked<F, r()>(unpacked, blocks, x.at(span, row), sums + row);
      });
    }
  }
  for (int64_t row = 0; row < x.count; ++row) store_strip(out, row, strip * kStrip, sums[row]);
}

// x holds at most kInt8RowBlock rows.
template <class F>
void int8_forward(const RoundedRows<F>& x, const Weights& w, const Output& out) {
  parallel_for(w.strips(), x.count * w.n * w.k, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
      if (x.count == 1) store_strip(out, 0, strip * kStrip, int8_row_times_strip<F>(x.blocks, w, strip));
      else int8_rows_times_strip(x, w, strip, out);
    }
  });
}

}  // namespace tljax
