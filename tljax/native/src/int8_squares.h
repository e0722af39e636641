// The inner loop for Arm's i8mm, which multiplies two rows of x by two of weights, eight values deep.
#pragma once

#include "int8_blocks.h"

#ifdef SQUARES

namespace tljax {

// Gives the totals that BlockProduct's own loop would. An odd last row has a copy of itself for a partner.
template <class F, int R>
INLINE void add_squares(const UnpackedBlock<F> (&w)[2], BlockProduct<F, R>& product) {
  constexpr int kPairs = (R + 1) / 2;
  Ints totals[kPairs][4] = {};
  ROLLED for (int g = 0; g < kGroups<F>; ++g) {
    Ints squares[kPairs][4] = {};
    UNROLLED for (int i = 0; i < F::kGroup / 8; ++i) {
      UNROLLED for (int p = 0; p < kPairs; ++p) {
        const int8x16_t x = vld1q_s8(product.row(2 * p + i % 2).values + g * F::kGroup + i / 2 * 16);
        UNROLLED for (int c = 0; c < 4; ++c) {
          const Words codes = w[c / 2].codes(g * (F::kGroup / 4) + 2 * i + c % 2);
          squares[p][c] = vmmlaq_s32(squares[p][c], x, int8x16_t(codes));
        }
      }
    }
    UNROLLED for (int c = 0; c < 4; ++c) {
      // Two rows' scales, twice.
      const int64_t* both = reinterpret_cast<const int64_t*>(&w[c / 2].scales[g]) + c % 2;
      const Ints scales = kGroups<F> == 1 ? Ints{} + 1 : Ints(vld1q_dup_s64(both));
      UNROLLED for (int p = 0; p < kPairs; ++p) totals[p][c] += squares[p][c] * scales;
    }
  }
  UNROLLED for (int i = 0; i < 2 * R; ++i) {
    const int r = i / 2, v = i % 2;
    const int64x2_t left = int64x2_t(totals[r / 2][2 * v]), right = int64x2_t(totals[r / 2][2 * v + 1]);
    product.totals[r][v] = Ints(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
  }
}

}  // namespace tljax

#endif
