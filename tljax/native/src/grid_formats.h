// The IQ1, IQ2 and IQ3 formats, which store the index of a grid's point for each run of four or eight values.
#pragma once

#include "block.h"
#include "grid_bits.h"

namespace tljax {

// A grid's points, in two forms.
template <int kPoints, int kCoordinates>
struct Grid {
  static constexpr int kSize = kPoints, kWordsInPoint = kCoordinates / 4, kDigitBits = 16 / kCoordinates;
  // A code for each coordinate, a byte each.
  alignas(64) uint32_t words[kPoints * kWordsInPoint] = {};
  // A digit for each coordinate, which indexes `level_codes`. The even ones fill the low byte.
  alignas(64) uint16_t digits[kPoints] = {};
  int8_t level_codes[16] = {};

  template <int kLevels>
  constexpr Grid(const char* bits, const int (&levels)[kLevels], int offset) {
    for (int i = 0; i < kLevels; ++i) level_codes[i] = levels[i] + offset;
    for (int number = 0, byte = 0; byte < kPoints * kCoordinates; ++number) {
      const char digit = bits[number / 4];
      if (!((digit < 'a' ? digit - '0' : digit - 'a' + 10) >> number % 4 & 1)) continue;
      for (int i = 0, rest = number; i < kCoordinates; ++i, ++byte, rest /= kLevels) {
        words[byte / 4] |= uint32_t(level_codes[rest % kLevels]) << byte % 4 * 8;
        digits[byte / kCoordinates] |= rest % kLevels << (i % 2 * 8 + i / 2 * kDigitBits);
      }
    }
  }

  // The codes of coordinates 4j to 4j + 3, from a point's digits in both shorts of a word.
  INLINE Words expand(Words point, int j) const {
    const UShorts shifts = UShorts(splat(uint32_t(kDigitBits * (2 * j | (2 * j + 1) << 16))));
    return look_up(level_codes, field(Words(UShorts(point) >> shifts), 0, kDigitBits));
  }
};

// What a packing of points gives, for each part of 32 values in a block:
//   indices(part, i)  The part's i-th word of indices, which are of type Index.
//   signs(part, i)    What `with_signs` needs for the part's i-th eight values, in every byte.
//   scale(g)          The scale of group g is twice this, plus 1.
// Its values reach at most kLargest steps from zero.
template <int kBytes, int kLargest, class IndexType>
struct Points : Block<256, kBytes> {
  using Block<256, kBytes>::Block;
  using Index = IndexType;
  static constexpr int kOffset = kLargest, kBits = kLargest > 16 ? 7 : 6;

  // A field that starts `at` bits into word `first`, or into those after it.
  INLINE Words bits(int first, unsigned at, int count) const {
    return (this->word(first + at / 32) >> (at % 32)) & ((1u << count) - 1);
  }
  // Indices 2i and 2i + 1 of a block that starts with its indices' low bytes. Their `count` high bits lie at
  // `at` and `at + stride`, counted as in `bits`.
  INLINE Words split_indices(int i, int first, int at, int count, int stride) const {
    Words pair = widen_bytes(this->word(i / 2), i % 2);
    const Words high = this->word(first + at / 32);
    UNROLLED for (int j = 0; j < 2; ++j) {
      const int from = at % 32 + j * stride, to = 8 + 16 * j;
      pair |= (from > to ? high >> (from - to) : high << (to - from)) & (((1u << count) - 1) << to);
    }
    return pair;
  }
  // The grid holds kOffset plus a magnitude. `mask` picks each byte's sign out of `signs`.
  static INLINE Words with_signs(Words codes, Words signs, uint32_t mask) {
    const Bytes positive = Bytes(codes), negative = uint8_t(2 * kOffset) - positive;
    return Words(Bytes(signs & mask) == Bytes{} ? positive : negative);
  }
};

// Gives each byte's seven signs the eighth, which makes the number of negative values even.
INLINE Words with_parity(Words signs) {
  Words parity = signs ^ (signs << 4);
  parity ^= parity << 2;
  parity ^= parity << 1;
  return signs | (parity & 0x80808080);
}

// Four fields of seven signs as bytes of eight.
INLINE Words spread_signs(Words word) {
  word = (word & 0x3fff) | ((word << 2) & 0x3fff0000);
  return with_parity((word & 0x007f007f) | ((word << 1) & 0x7f007f00));
}

struct Iq3S : Points<110, 16, uint16_t> {
  using Points::Points;
  static constexpr Grid<512, 4> kGrid{grid_bits::IQ3_S, {1, 3, 5, 7, 9, 11, 13, 15}, kOffset};
  INLINE Words indices(int part, int i) const { return split_indices(4 * part + i, 16, 8 * part + 2 * i, 1, 1); }
  INLINE Words signs(int part, int i) const { return repeat_byte(word(18 + part), i); }
  INLINE Words scale(int g) const { return bits(26, 4 * g, 4); }
};

struct Iq3Xxs : Points<98, 62, uint8_t> {
  using Points::Points;
  static constexpr Grid<256, 4> kGrid{grid_bits::IQ3_XXS, {4, 12, 20, 28, 36, 44, 52, 62}, kOffset};
  INLINE Floats d() const { return Points::d() / 4; }
  INLINE Words indices(int part, int i) const { return word(2 * part + i); }
  INLINE Words signs(int part, int i) const { return repeat_byte(spread_signs(word(16 + part)), i); }
  INLINE Words scale(int g) const { return word(16 + g) >> 28; }
};

struct Iq2S : Points<82, 43, uint16_t> {
  using Points::Points;
  static constexpr int kGroup = 16;
  static constexpr Grid<1024, 8> kGrid{grid_bits::IQ2_S, {8, 25, 43}, kOffset};
  INLINE Floats d() const { return Points::d() / 8; }
  INLINE Words indices(int part, int i) const { return split_indices(2 * part + i, 16, 8 * part + 4 * i, 2, 2); }
  INLINE Words signs(int part, int i) const { return repeat_byte(word(8 + part), i); }
  INLINE Words scale(int g) const { return bits(18, 4 * g, 4); }
};

struct Iq2Xs : Points<74, 43, uint16_t> {
  using Points::Points;
  static constexpr int kGroup = 16;
  static constexpr Grid<512, 8> kGrid{grid_bits::IQ2_XS, {8, 25, 43}, kOffset};
  INLINE Floats d() const { return Points::d() / 8; }
  INLINE Words indices(int part, int i) const { return word(2 * part + i) & 0x01ff01ff; }
  INLINE Words signs(int part, int i) const {
    const Words even = (word(2 * part) >> 9) & 0x007f007f, odd = (word(2 * part + 1) >> 1) & 0x7f007f00;
    return repeat_byte(with_parity(even | odd), i % 2 * 2 + i / 2);
  }
  INLINE Words scale(int g) const { return bits(16, 4 * g, 4); }
};

struct Iq2Xxs : Points<66, 43, uint8_t> {
  using Points::Points;
  static constexpr Grid<256, 8> kGrid{grid_bits::IQ2_XXS, {8, 25, 43}, kOffset};
  INLINE Floats d() const { return Points::d() / 8; }
  INLINE Words indices(int part, int) const { return word(2 * part); }
  INLINE Words signs(int part, int i) const { return repeat_byte(spread_signs(word(2 * part + 1)), i); }
  INLINE Words scale(int g) const { return word(2 * g + 1) >> 28; }
};

// IQ1's values are -1, 0 or 1, moved up or down by an eighth. The grid holds them in eighths, moved up.
constexpr Grid<2048, 8> kIq1Grid{grid_bits::IQ1_S, {-7, 1, 9}, 9};

template <int kBytes>
struct ShiftedPoints : Points<kBytes, 9, uint16_t> {
  using Points<kBytes, 9, uint16_t>::Points;
  static constexpr const auto& kGrid = kIq1Grid;
  static INLINE Words with_signs(Words codes, Words down, uint32_t) { return codes - down; }
};

struct Iq1M : ShiftedPoints<56> {
  using ShiftedPoints::ShiftedPoints;
  static constexpr int kGroup = 16;
  // The float16 is spread over the top nibbles of four shorts.
  INLINE Floats d() const {
    const Words nibbles = ((word(12) >> 12) & 0x000f000f) | ((word(13) >> 4) & 0x0f000f00);
    return low_half(nibbles | nibbles >> 12) / 8;
  }
  INLINE Words indices(int part, int i) const { return split_indices(2 * part + i, 8, 16 * part + 8 * i, 3, 4); }
  INLINE Words signs(int part, int i) const {
    return repeat_byte((bits(8, 16 * part, 16) >> (2 + i % 2 * 4)) & 0x0202, i / 2);
  }
  INLINE Words scale(int g) const { return bits(12, g / 4 * 16 + g % 4 * 3, 3); }
};

struct Iq1S : ShiftedPoints<50> {
  using ShiftedPoints::ShiftedPoints;
  INLINE Floats d() const { return ShiftedPoints::d() / 8; }
  INLINE Words indices(int part, int i) const { return split_indices(2 * part + i, 8, 16 * part + 6 * i, 3, 3); }
  INLINE Words signs(int part, int) const { return repeat_byte(bits(8, 16 * part + 14, 2) & 2, 0); }
  INLINE Words scale(int g) const { return bits(8, 16 * g + 12, 3); }
};

// The decoder of packing P. It looks up all of a block's points when it is made, in one function that every
// product calls.
template <class P>
struct GridBlock : P {
  static constexpr bool kSignedScales = false, kLookedUp = true;

  INLINE GridBlock(const Weights& w, const uint32_t* rows, int64_t index) : P(w, rows, index) {
    look_up_points(*this, all_codes, all_scales);
  }
  INLINE Words codes(int j) const { return all_codes[j]; }
  INLINE Words scales(int g) const { return all_scales[g]; }
  static constexpr int scale_byte(int) { return 0; }

 private:
  __attribute__((noinline)) static void look_up_points(const P& block, Words* __restrict codes,
                                                       Words* __restrict scales) {
    using Index = typename P::Index;
    constexpr int kInWord = 4 / sizeof(Index), kPoints = 8 / P::kGrid.kWordsInPoint, kWords = kPoints / kInWord;
    Words indices[8][kWords];
    UNROLLED for (int part = 0; part < 8; ++part) {
      UNROLLED for (int i = 0; i < kWords; ++i) indices[part][i] = block.indices(part, i);
    }
    UNROLLED for (int g = 0; g < 256 / P::kGroup; ++g) scales[g] = 2 * block.scale(g) + 1;
    ROLLED for (int part = 0; part < 8; ++part, codes += 8) {
      block.prefetch(part, 8);
      const auto index = [&](int i) { return (const Index*)&indices[part][i / kInWord] + i % kInWord; };
      Words signs[4];
      UNROLLED for (int i = 0; i < 4; ++i) signs[i] = block.signs(part, i);
      UNROLLED for (int i = 0; i < 4; ++i) {
        Words eight[2];
        if constexpr (P::kGrid.kSize <= kMostPermuted) {
          UNROLLED for (int j = 0; j < 2; ++j) {
            const int point = (2 * i + j) * kPoints / 8, pair = point / 2;
            const Words shorts = kInWord == 2 ? indices[part][pair] : widen_bytes(indices[part][pair / 2], pair % 2);
            const Words digits = permute_shorts<P::kGrid.kSize>(P::kGrid.digits, shorts);
            eight[j] = P::kGrid.expand(repeat_short(digits, point % 2), j % P::kGrid.kWordsInPoint);
          }
        } else if constexpr (kPoints == 4) {
          gather_pairs(P::kGrid.words, index(i), eight, EachLane{});
        } else {
          UNROLLED for (int j = 0; j < 2; ++j) eight[j] = gather(P::kGrid.words, index(2 * i + j), EachLane{});
        }
        UNROLLED for (int j = 0; j < 2; ++j) codes[2 * i + j] = P::with_signs(eight[j], signs[i], 0x08040201u << 4 * j);
      }
    }
  }

  Words all_codes[64], all_scales[256 / P::kGroup];
};

using IQ3_S = GridBlock<Iq3S>;
using IQ3_XXS = GridBlock<Iq3Xxs>;
using IQ2_S = GridBlock<Iq2S>;
using IQ2_XS = GridBlock<Iq2Xs>;
using IQ2_XXS = GridBlock<Iq2Xxs>;
using IQ1_M = GridBlock<Iq1M>;
using IQ1_S = GridBlock<Iq1S>;

}  // namespace tljax
