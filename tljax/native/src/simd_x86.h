// The operations of simd.h for AVX2 and AVX-512.
#pragma once

#include "vectors.h"

namespace tljax {

// Keeps a running sum in order. Left free, GCC computes every term first and spills them all.
template <class Vector>
INLINE void pin([[maybe_unused]] Vector& value) {
#ifndef SIMDE_VERSION  // An emulated vector is no register.
  asm volatile("" : "+v"(value));
#endif
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }

// Rearranges the bytes of each word. A selector byte of 0x80 gives zero.
INLINE Words shuffle_bytes(Words word, uint32_t selector) {
  Words word_starts;
  UNROLLED for (int i = 0; i < kLanes; ++i) word_starts[i] = 0x04040404 * (i % 4);
  return Words(X86(shuffle_epi8)(Register(word), Register(word_starts + selector)));
}

INLINE Ints unsigned_byte(Words word, int byte) {
  return Ints(byte == 0 ? word & 255 : byte == 3 ? word >> 24 : shuffle_bytes(word, 0x80808000 + byte));
}

// A byte of each word, in all four of the word's bytes.
INLINE Words repeat_byte(Words word, int byte) { return shuffle_bytes(word, 0x01010101 * byte); }

// One half of each word, in both of the word's shorts.
INLINE Words repeat_short(Words word, int half) { return shuffle_bytes(word, 0x01000100 + 0x02020202 * half); }

// The two bytes of one half of each word, as the word's shorts.
INLINE Words widen_bytes(Words word, int half) { return shuffle_bytes(word, 0x80018000 + 0x00020002 * half); }

// A byte of each word, in both of the word's shorts.
template <bool kSigned>
INLINE Shorts spread_byte(Words word, int byte) {
  if constexpr (kSigned) return Shorts(shuffle_bytes(word, 0x00800080 + 0x01000100 * byte)) >> 8;
  else return Shorts(shuffle_bytes(word, 0x80008000 + 0x00010001 * byte));
}

// Unsigned bytes times signed bytes, summed in pairs.
INLINE UShorts multiply_pairs(Words codes, Words x) {
  return UShorts(X86(maddubs_epi16)(Register(codes), Register(x)));
}

// The same for signed codes. No byte of x may be -128.
INLINE UShorts multiply_signed_pairs(Words codes, Words x) {
#if defined(__AVX512BW__)
  Register flipped = _mm512_mask_sub_epi8(Register(x), _mm512_movepi8_mask(Register(codes)), Register{}, Register(x));
#else
  Register flipped = _mm256_sign_epi8(Register(x), Register(codes));
#endif
  return multiply_pairs(Words(X86(abs_epi8)(Register(codes))), Words(flipped));
}

// The sum of each word's two signed shorts, times a scale that is the same in both.
INLINE Ints scale_pairs(UShorts pairs, Shorts scale) { return Ints(X86(madd_epi16)(Register(pairs), Register(scale))); }

// Adds the products of each word's two signed shorts.
INLINE Ints add_short_products(Ints sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(Register(sums), Register(a), Register(b)));
#elif defined(__AVXVNNI__)
  return Ints(_mm256_dpwssd_avx_epi32(Register(sums), Register(a), Register(b)));
#else
  return Ints(Words(sums) + Words(X86(madd_epi16)(Register(a), Register(b))));
#endif
}

INLINE Words look_up(const int8_t (&table)[16], Words nibbles) {
  Words repeated;
  UNROLLED for (int i = 0; i < kLanes; ++i) repeated[i] = load<uint32_t>(table + i % 4 * 4);
  return Words(X86(shuffle_epi8)(Register(repeated), Register(nibbles)));
}

// The float16 in the low half of each word.
INLINE Floats low_half(Words word) {
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(Register(word)));
#else
  const Register gather = _mm256_set1_epi64x(0x0d0c090805040100);
  Register packed = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(Register(word), gather), 0x08);
  return _mm256_cvtph_ps(_mm256_castsi256_si128(packed));
#endif
}

INLINE Floats load_floats(const Half* from) {
#if defined(__AVX512BW__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#else
  return _mm256_cvtph_ps(load<__m128i>(from));
#endif
}

INLINE Half to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace tljax
