// One decoder for each weight format, and the table of them. block.h says what a decoder gives.
#pragma once

#include "block.h"
#include "grid_formats.h"

namespace tljax {

struct Q4_0 : Block<32, 18> {
  using Block::Block;
  static constexpr int kBits = 4, kOffset = 8;
  INLINE Words codes(int j) const { return nibbles(0, 4, j); }
};

struct Q4_1 : Block<32, 20> {
  using Block::Block;
  static constexpr int kBits = 4;
  static constexpr bool kBiased = true;
  INLINE Words codes(int j) const { return nibbles(1, 4, j); }
  INLINE Floats bias(int) const { return high_half(word(0)); }
};

struct Q5_0 : Block<32, 22> {
  using Block::Block;
  static constexpr int kBits = 5, kOffset = 16;
  INLINE Words codes(int j) const { return nibbles(1, 4, j) | field(word(0), j, 1, 4); }
};

struct Q5_1 : Block<32, 24> {
  using Block::Block;
  static constexpr int kBits = 5;
  static constexpr bool kBiased = true;
  INLINE Words codes(int j) const { return nibbles(2, 4, j) | field(word(1), j, 1, 4); }
  INLINE Floats bias(int) const { return high_half(word(0)); }
};

struct Q8_0 : Block<32, 34> {
  using Block::Block;
  static constexpr int kBits = 8;
  static constexpr bool kSigned = true;
  INLINE Words codes(int j) const { return word(j); }
};

struct Q2_K : Block<256, 84> {
  using Block::Block;
  static constexpr int kBits = 2, kGroup = 16;
  static constexpr bool kBiased = true, kSignedScales = false;
  INLINE Floats d() const { return low_half(word(20)); }
  INLINE Words codes(int j) const { return crumbs(4, j); }
  INLINE Words scales(int g) const { return field(word(g / 4), 0, 4); }
  INLINE Floats bias(int g) const {
    return -high_half(word(20)) * byte_value<false>(field(word(g / 4), 4, 4), g % 4);
  }
};

struct Q3_K : Block<256, 110> {
  using Block::Block;
  static constexpr int kBits = 3, kGroup = 16, kOffset = 4;
  INLINE Words codes(int j) const { return crumbs(8, j) | field(word(j % 8), j / 8, 1, 2); }
  INLINE Words scales(int g) const {
    return Words(Bytes(nibbles(24, 2, g / 4) | field(word(26), g / 4 * 2, 2, 4)) - 32);
  }
};

template <int kBytes>
struct SixBitScales : Block<256, kBytes> {
  using Block<256, kBytes>::Block;
  static constexpr bool kBiased = true, kSignedScales = false;
  INLINE Words scales(int g) const { return six_bits(0, g / 4); }
  INLINE Floats bias(int g) const {
    return -high_half(this->word(0)) * byte_value<false>(six_bits(1, g / 4), g % 4);
  }
  INLINE Words six_bits(int mins, int i) const {
    const Words first = this->word(1 + mins);
    return i == 0 ? field(first, 0, 6) : field(this->word(3), 4 * mins, 4) | field(first, 6, 2, 4);
  }
};

struct Q4_K : SixBitScales<144> {
  using SixBitScales::SixBitScales;
  static constexpr int kBits = 4;
  INLINE Words codes(int j) const { return nibbles(4, 8, j); }
};

struct Q5_K : SixBitScales<176> {
  using SixBitScales::SixBitScales;
  static constexpr int kBits = 5;
  INLINE Words codes(int j) const { return nibbles(12, 8, j) | field(word(4 + j % 8), j / 8, 1, 4); }
};

struct Q6_K : Block<256, 210> {
  using Block::Block;
  static constexpr int kBits = 6, kGroup = 16, kOffset = 32;
  INLINE Words codes(int j) const { return nibbles(0, 16, j) | crumbs(32, j, 4); }
  INLINE Words scales(int g) const { return word(48 + g / 4); }
};

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL : Block<32, 18> {
  using Block::Block;
  static constexpr int kBits = 8;
  static constexpr bool kSigned = true;
  INLINE Words codes(int j) const { return look_up(kIq4Levels, nibbles(0, 4, j)); }
};

struct IQ4_XS : Block<256, 136> {
  using Block::Block;
  static constexpr int kBits = 8;
  static constexpr bool kSigned = true;
  INLINE Words codes(int j) const { return look_up(kIq4Levels, nibbles(2, 4, j)); }
  INLINE Words scales(int g) const {
    const Words scale = (((word(1) >> (4 * g)) & 15) | ((word(0) >> (12 + 2 * g)) & 48)) - 32;
    return scale << (g % 4 * 8);
  }
};

// Twice the values of a four-bit float, plus 12.
constexpr int8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct MXFP4 : Block<32, 17> {
  using Block::Block;
  static constexpr int kBits = 8, kOffset = 12;
  INLINE Words codes(int j) const { return look_up(kFp4Codes, nibbles(0, 4, j)); }
  // 2^(exponent - 128). The two subnormal powers give zero, as they would on XLA's threads anyway.
  INLINE Floats d() const {
    const Ints exponent = unsigned_byte(lone_scale, 0);
    return Floats((exponent + (exponent > 0)) << 23);
  }
};

// A float format's block is one word, and `value(i)` its i-th value.
template <int kValues>
struct FloatBlock : Block<kValues, 4> {
  using Block<kValues, 4>::Block;
  static constexpr bool kFloat = true;
};

struct F32 : FloatBlock<1> {
  using FloatBlock::FloatBlock;
  INLINE Floats value(int) const { return Floats(word(0)); }
};

struct F16 : FloatBlock<2> {
  using FloatBlock::FloatBlock;
  INLINE Floats value(int i) const { return i ? high_half(word(0)) : low_half(word(0)); }
};

struct BF16 : FloatBlock<2> {
  using FloatBlock::FloatBlock;
  INLINE Floats value(int i) const { return Floats(i ? word(0) & 0xffff0000 : word(0) << 16); }
};

template <class F>
constexpr int kGroups = F::kValues / F::kGroup;

// What one step of a code is worth in group g.
template <class F>
INLINE Floats code_step(const F& block, int g) {
  if constexpr (kGroups<F> == 1) return block.d();
  else return block.d() * byte_value<F::kSignedScales>(block.scales(g), F::scale_byte(g));
}

// Calls `body` for each group of a strip's two blocks. Packed words need g as a constant. Codes that are
// already looked up do not, and a loop compiles much faster.
template <class F, class Body>
INLINE void for_each_group(const F& left, const F& right, Body body, bool prefetches = true) {
  if constexpr (F::kLookedUp) {
    ROLLED for (int g = 0; g < kGroups<F>; ++g) body(g);
  } else {
    UNROLLED for (int g = 0; g < kGroups<F>; ++g) {
      if (prefetches) prefetch_weights(left, right, g, kGroups<F>);
      body(g);
      forget_loads();
    }
  }
}

template <class F>
struct Tag {
  using Format = F;
};

// Calls `visit` with the tag of ggml's type id. False if the id is unknown.
template <class Visitor>
bool with_format(int id, Visitor visit) {
  switch (id) {
    case 0: return visit(Tag<F32>{}), true;
    case 1: return visit(Tag<F16>{}), true;
    case 2: return visit(Tag<Q4_0>{}), true;
    case 3: return visit(Tag<Q4_1>{}), true;
    case 6: return visit(Tag<Q5_0>{}), true;
    case 7: return visit(Tag<Q5_1>{}), true;
    case 8: return visit(Tag<Q8_0>{}), true;
    case 10: return visit(Tag<Q2_K>{}), true;
    case 11: return visit(Tag<Q3_K>{}), true;
    case 12: return visit(Tag<Q4_K>{}), true;
    case 13: return visit(Tag<Q5_K>{}), true;
    case 14: return visit(Tag<Q6_K>{}), true;
    case 16: return visit(Tag<IQ2_XXS>{}), true;
    case 17: return visit(Tag<IQ2_XS>{}), true;
    case 18: return visit(Tag<IQ3_XXS>{}), true;
    case 19: return visit(Tag<IQ1_S>{}), true;
    case 20: return visit(Tag<IQ4_NL>{}), true;
    case 21: return visit(Tag<IQ3_S>{}), true;
    case 22: return visit(Tag<IQ2_S>{}), true;
    case 23: return visit(Tag<IQ4_XS>{}), true;
    case 29: return visit(Tag<IQ1_M>{}), true;
    case 30: return visit(Tag<BF16>{}), true;
    case 39: return visit(Tag<MXFP4>{}), true;
    default: return false;
  }
}

}  // namespace tljax
