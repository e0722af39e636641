// Each word's sum of four codes times four signed bytes of x: in 32 bits where one instruction does that, and
// otherwise as two sums of 16 bits. A scale is in the form that multiplies such a sum.
#pragma once

#include "simd.h"

namespace tljax {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(NEON)

constexpr bool kWideDots = true;
using Dots = Ints;
using Scales = Ints;

template <bool kSigned>
INLINE Scales byte_scale(Words word, int byte) {
  return byte_of<kSigned>(word, byte);
}

INLINE Ints scale_dots(Dots dots, Scales scale) { return dots * scale; }

#else

constexpr bool kWideDots = false;
using Dots = UShorts;
using Scales = Shorts;

template <bool kSigned>
INLINE Scales byte_scale(Words word, int byte) {
  return spread_byte<kSigned>(word, byte);
}

INLINE Ints scale_dots(Dots dots, Scales scale) { return scale_pairs(dots, scale); }

#endif

#ifdef NEON
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

// Adds the codes times the i-th four values of x, where i is known at compile time.
INLINE Dots add_dots(Dots dots, Words codes, const int8_t* x, int i) {
#ifdef NEON
  const int8x16_t sixteen = vld1q_s8(x + i / 4 * 16);
  switch (i % 4) {
    case 0: return vdotq_laneq_s32(dots, int8x16_t(codes), sixteen, 0);
    case 1: return vdotq_laneq_s32(dots, int8x16_t(codes), sixteen, 1);
    case 2: return vdotq_laneq_s32(dots, int8x16_t(codes), sixteen, 2);
    default: return vdotq_laneq_s32(dots, int8x16_t(codes), sixteen, 3);
  }
#else
  const Words four = splat(load<uint32_t>(x + 4 * i));
#if defined(__AVX512VNNI__)
  return Dots(_mm512_dpbusd_epi32(Register(dots), Register(codes), Register(four)));
#elif defined(__AVXVNNI__)
  return Dots(_mm256_dpbusd_avx_epi32(Register(dots), Register(codes), Register(four)));
#else
  return dots + multiply_pairs(codes, four);
#endif
#endif
}

#ifndef NEON
// Signed codes times four values of x and a scale, for dots that take only unsigned ones.
template <class Scale>
INLINE Ints signed_products(Words codes, const int8_t* x, Scale scale) {
  return scale_pairs(multiply_signed_pairs(codes, splat(load<uint32_t>(x))), scale);
}
#endif

}  // namespace tljax
