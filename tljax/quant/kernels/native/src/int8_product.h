// x @ w.T with x rounded to int8. A row's result is the same whatever rows come with it.
#pragma once

#include "int8_rounding.h"

namespace tljax {

// A block read straight from the packed weights, for a single row of x.
template <class F>
struct PackedBlock {
  static constexpr bool kNeedsConstantGroup = true;
  F block;

  INLINE Words codes(int j) const { return block.codes(j); }
  INLINE Floats d() const { return block.d(); }
  INLINE Shorts scale(int g) const {
    if constexpr (kGroups<F> == 1) return Shorts{} + 1;
    else return spread_byte(block.scales(g / 4), g % 4);
  }
  INLINE Floats bias(int g) const {
    if constexpr (kCentre<F> == F::kOffset) return block.bias(g);
    else return fma(code_step(block, g), splat(float(kCentre<F>)), block.bias(g));
  }
};

// A block unpacked into the first-level cache, once for many rows of x.
template <class F>
struct UnpackedBlock {
  static constexpr bool kNeedsConstantGroup = false;
  Words all_codes[F::kValues / 4];
  Shorts scales[kGroups<F>];
  Floats biases[F::kBiased ? kGroups<F> : 1], block_scale;

  INLINE void unpack(const PackedBlock<F> from) __restrict {
    UNROLLED for (int j = 0; j < F::kValues / 4; ++j) all_codes[j] = from.codes(j);
    UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
      if constexpr (kGroups<F> > 1) scales[g] = from.scale(g);
      if constexpr (F::kBiased) biases[g] = from.bias(g);
    }
    block_scale = from.d();
  }
  INLINE Words codes(int j) const { return all_codes[j]; }
  INLINE Floats d() const { return block_scale; }
  INLINE Shorts scale(int g) const { return kGroups<F> == 1 ? Shorts{} + 1 : scales[g]; }
  INLINE Floats bias(int g) const { return biases[g]; }
};

// The products of one block, for R rows of x and V vectors of weight rows.
template <class F, int R, int V>
struct BlockProduct {
  const RoundedBlock<F>* x;
  Ints totals[R][V] = {};

  INLINE const RoundedBlock<F>& row(int r) const { return x[r * RoundedRows<F>::kBlocksInSpan]; }

  template <class Source>
  INLINE void add_group(const Source* w, int g) {
    constexpr int kWords = F::kGroup / 4;
    UShorts pairs[R][V];
    UNROLLED for (int i = 0; i < kWords; ++i) {
      Words codes[V];
      UNROLLED for (int v = 0; v < V; ++v) codes[v] = w[v].codes(g * kWords + i);
      UNROLLED for (int r = 0; r < R; ++r) {
        const Words values = row(r).four_values(g * kWords + i);
        UNROLLED for (int v = 0; v < V; ++v) {
          if constexpr (F::kSigned) {
            totals[r][v] += scale_pairs(multiply_signed_pairs(codes[v], values), w[v].scale(g));
            pin(totals[r][v]);
          } else {
            pairs[r][v] = (i ? pairs[r][v] : row(r).starting_pairs(g)) + multiply_pairs(codes[v], values);
            pin(pairs[r][v]);
          }
        }
      }
    }
    if constexpr (!F::kSigned) {
      UNROLLED for (int v = 0; v < V; ++v) {
        const Shorts scale = w[v].scale(g);
        UNROLLED for (int r = 0; r < R; ++r) totals[r][v] += scale_pairs(pairs[r][v], scale);
      }
      if constexpr (R == 1) pin(totals[0][0]);
    }
  }

  // Row r of the sums starts at sums[2 * r].
  template <class Source>
  INLINE void add_to(const Source* w, Floats* __restrict sums) {
    if constexpr (Source::kNeedsConstantGroup) {
      UNROLLED for (int g = 0; g < kGroups<F>; ++g) add_group(w, g);
    } else {
      ROLLED for (int g = 0; g < kGroups<F>; ++g) add_group(w, g);
    }
    UNROLLED for (int r = 0; r < R; ++r) {
      UNROLLED for (int v = 0; v < V; ++v) {
        Floats sum = fma(to_floats(totals[r][v]), w[v].d() * row(r).scale, sums[2 * r + v]);
        if constexpr (F::kBiased) {
          UNROLLED for (int g = 0; g < kGroups<F>; ++g) sum = fma(w[v].bias(g), splat(row(r).sums[g]), sum);
        }
        sums[2 * r + v] = sum;
      }
    }
  }
};

template <class F>
Strip int8_row_times_strip(const RoundedBlock<F>* x, const Weights& w, int64_t strip) {
  const uint32_t* rows[2] = {w.lanes(2 * strip), w.lanes(2 * strip + 1)};
  Strip sums{};
  for (int64_t b = 0; b < w.k / F::kValues; ++b) {
    ROLLED for (int half = 0; half < 2; ++half) {
      const PackedBlock<F> packed{F(rows[half], b)};
      prefetch_weights(packed.block, half);
      BlockProduct<F, 1, 1>{x + b}.add_to(&packed, &sums.half[half]);
    }
  }
  return sums;
}

template <class F, int R>
__attribute__((noinline)) void add_unpacked(const UnpackedBlock<F> (*w)[2], int blocks, const RoundedBlock<F>* x,
                                            Strip* sums) {
  ROLLED for (int b = 0; b < (kGroups<F> > 1 ? 1 : blocks); ++b) {
    BlockProduct<F, R, 2>{x + b}.add_to(w[b], sums->half);
  }
}

constexpr int kInt8Rows = 4, kInt8RowBlock = 128;

template <class F>
void int8_rows_times_strip(const RoundedRows<F>& x, const Weights& w, int64_t strip, const Output& out) {
  constexpr int kBlocksInSpan = RoundedRows<F>::kBlocksInSpan;
  const uint32_t* rows[2] = {w.lanes(2 * strip), w.lanes(2 * strip + 1)};
  UnpackedBlock<F> unpacked[kBlocksInSpan][2];
  Strip sums[kInt8RowBlock];
  std::fill_n(sums, x.count, Strip{});
  for (int64_t span = 0; span * kSpan < w.k; ++span) {
    const int blocks = std::min<int64_t>(kSpan, w.k - span * kSpan) / F::kValues;
    ROLLED for (int i = 0; i < 2 * blocks; ++i) {
      const F block(rows[i % 2], span * kBlocksInSpan + i / 2);
      prefetch_weights(block, i % 2);
      unpacked[i / 2][i % 2].unpack({block});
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
