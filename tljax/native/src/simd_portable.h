// The operations of simd.h for any processor.
#pragma once

#include "vectors.h"

namespace tljax {

template <class Vector>
INLINE void pin([[maybe_unused]] Vector& value) {
#if defined(__SSE2__)
  asm volatile("" : "+x"(value));
#endif
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Ints unsigned_byte(Words word, int byte) { return Ints((word >> (8 * byte)) & 255); }
INLINE Words repeat_byte(Words word, int byte) { return Words(unsigned_byte(word, byte)) * 0x01010101; }
INLINE Words repeat_short(Words word, int half) { return (word >> 16 * half & 0xffff) * 0x00010001; }

INLINE Words widen_bytes(Words word, int half) {
  return Words(unsigned_byte(word, 2 * half) | unsigned_byte(word, 2 * half + 1) << 16);
}

template <bool kSigned>
INLINE Shorts spread_byte(Words word, int byte) {
  Words value = Words(kSigned ? signed_byte(word, byte) : unsigned_byte(word, byte));
  return Shorts((value & 0xffff) | (value << 16));
}

INLINE UShorts even_bytes(Words word) { return UShorts(Shorts(UShorts(word) << 8) >> 8); }
INLINE UShorts odd_bytes(Words word) { return UShorts(Shorts(word) >> 8); }

INLINE UShorts multiply_pairs(Words codes, Words x) {
  return (UShorts(codes) & 255) * even_bytes(x) + (UShorts(codes) >> 8) * odd_bytes(x);
}

INLINE UShorts multiply_signed_pairs(Words codes, Words x) {
  return even_bytes(codes) * even_bytes(x) + odd_bytes(codes) * odd_bytes(x);
}

INLINE Ints scale_pairs(UShorts pairs, Shorts scale) {
  return ((Ints(Words(pairs) << 16) >> 16) + (Ints(pairs) >> 16)) * (Ints(scale) >> 16);
}

inline Words look_up(const int8_t (&table)[16], Words nibbles) {
  Bytes values = Bytes(nibbles);
  for (int i = 0; i < 4 * kLanes; ++i) values[i] = table[values[i]];
  return Words(values);
}

// Subnormal halves go through an integer, because XLA's threads flush subnormal floats to zero.
INLINE Floats low_half(Words word) {
  Ints magnitude = Ints(word & 0x7fff);
  Ints normal = ((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
  Floats value = select(magnitude < 0x400, to_floats(magnitude) * 0x1p-24f, Floats(normal));
  return Floats(Words(value) | ((word & 0x8000) << 16));
}

INLINE Floats load_floats(const Half* from) {
  typedef Half Halves __attribute__((vector_size(2 * kLanes)));
  return low_half(__builtin_convertvector(load<Halves>(from), Words));
}

inline Half to_half(float value) {
  const uint32_t bits = load<uint32_t>(&value), sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
  if (magnitude < 0x38800000) return sign | uint32_t(__builtin_rintf(__builtin_fabsf(value) * 0x1p24f));
  return sign | ((magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

}  // namespace tljax
