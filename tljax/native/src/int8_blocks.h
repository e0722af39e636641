// One block of weights times rows of x that are rounded to int8.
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
#ifdef SQUARES
    // Eight centred codes of each of two rows.
    UNROLLED for (int j = g * kWords; j < (g + 1) * kWords; j += 2) {
      const Words first = Words(Bytes(from.codes(j)) - kCentre<F>);
      const Words second = Words(Bytes(from.codes(j + 1)) - kCentre<F>);
      all_codes[j] = vzip1q_u32(first, second), all_codes[j + 1] = vzip2q_u32(first, second);
    }
#else
    UNROLLED for (int i = 0; i < kWords; ++i) all_codes[g * kWords + i] = from.codes(g * kWords + i);
#endif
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

#ifdef X86
// The same for signed codes, where dots take only unsigned ones. A negative code w times x is |w| * ~x + |w|, and
// more of the processor's units flip bits than change a sign.
template <class F>
struct FlippingBlock {
  Words sizes[F::kValues / 4], flips[F::kValues / 4];
  Ints negative_sizes;
  Floats block_scale;

  INLINE void unpack_group(const PackedBlock<F>& from, int) {
    UShorts pairs{};
    UNROLLED for (int j = 0; j < F::kValues / 4; ++j) {
      const Words codes = from.codes(j);
      sizes[j] = Words(X86(abs_epi8)(Register(codes))), flips[j] = Words(Bytes(codes) > 127);
      pairs -= multiply_pairs(sizes[j], flips[j]);
    }
    negative_sizes = scale_pairs(pairs, Shorts{} + 1);
  }
  INLINE void unpack_scales(const PackedBlock<F>& from) { block_scale = from.d(); }
  INLINE Floats d() const { return block_scale; }
};
#endif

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

#ifdef X86
  INLINE void add_group(const FlippingBlock<F> (&w)[2], int) {
    UNROLLED for (int i = 0; i < F::kValues / 4; ++i) {
      UNROLLED for (int r = 0; r < R; ++r) {
        const Words four = splat(load<uint32_t>(row(r).values + 4 * i));
        UNROLLED for (int v = 0; v < 2; ++v) {
          const Ints sums = scale_pairs(multiply_pairs(w[v].sizes[i], four ^ w[v].flips[i]), Shorts{} + 1);
          totals[r][v] = (i ? totals[r][v] : w[v].negative_sizes) + sums;
          pin(totals[r][v]);
        }
      }
    }
  }
#endif

  // A run of group g whose products are summed before they are scaled.
  template <class Source>
  INLINE void add_run(const Source (&w)[2], int g, int run) {
    constexpr int kWords = kSummed<F> / 4;
    constexpr bool kSigned = F::kSigned && !kWideDots;
    Dots dots[R][2];
    UNROLLED for (int i = 0; i < kWords; ++i) {
      const Words codes[2] = {w[0].codes(run * kWords + i), w[1].codes(run * kWords + i)};
      UNROLLED for (int r = 0; r < R; ++r) {
        const int8_t* values = row(r).values + run * kSummed<F>;
        UNROLLED for (int v = 0; v < 2; ++v) {
          if constexpr (kSigned) {
            totals[r][v] += signed_products(codes[v], values + 4 * i, w[v].scale(g));
            pin(totals[r][v]);
          } else {
            dots[r][v] = add_dots(i ? dots[r][v] : row(r).starting_dots(run), codes[v], values, i);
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
  INLINE void finish(const Source (&w)[2], Strip* sums) {
    const Floats d[2] = {w[0].d(), w[1].d()};
    Floats results[R][2];
    UNROLLED for (int i = 0; i < 2 * R; ++i) {
      const int r = i / 2, v = i % 2;
      results[r][v] = fma(to_floats(totals[r][v]), d[v] * row(r).scale, sums[r].half[v]);
      if constexpr (R > 1) pin(results[r][v]);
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

}  // namespace tljax
