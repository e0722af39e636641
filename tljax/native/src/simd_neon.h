// The operations of simd.h for NEON. simd_x86.h says what each does.
#pragma once

#include "vectors.h"

namespace tljax {

template <class Vector>
INLINE void pin(Vector& value) {
  asm volatile("" : "+w"(value));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

INLINE Words shuffle_bytes(Words word, uint32_t selector) {
  return Words(vqtbl1q_u8(uint8x16_t(word), uint8x16_t(Words{0, 0x04040404, 0x08080808, 0x0c0c0c0c} + selector)));
}

INLINE Ints unsigned_byte(Words word, int byte) {
  return Ints(byte == 0 ? word & 255 : byte == 3 ? word >> 24 : shuffle_bytes(word, 0x80808000 + byte));
}

INLINE Words repeat_byte(Words word, int byte) { return shuffle_bytes(word, 0x01010101 * byte); }
INLINE Words repeat_short(Words word, int half) { return shuffle_bytes(word, 0x01000100 + 0x02020202 * half); }
INLINE Words widen_bytes(Words word, int half) { return shuffle_bytes(word, 0x80018000 + 0x00020002 * half); }

INLINE Words look_up(const int8_t (&table)[16], Words nibbles) {
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(nibbles)));
}

INLINE Floats low_half(Words word) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(word))); }
INLINE Floats load_floats(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE Half to_half(float value) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(splat(value))), 0); }

}  // namespace tljax
