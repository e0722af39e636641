// Vectors of the target's native width, and the few operations that C++ operators do not give.
// This is the only file that knows an instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#define ROLLED _Pragma("GCC unroll 1")

namespace tljax {

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
constexpr int kLanes = 16;
using Register = __m512i;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
constexpr int kLanes = 8;
using Register = __m256i;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UShorts __attribute__((vector_size(4 * kLanes)));
typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

using Half = uint16_t;

template <class Vector>
INLINE Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat(uint32_t value) { return value + Words{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return Floats((mask & Ints(yes)) | (~mask & Ints(no))); }
INLINE Ints signed_byte(Words word, int byte) { return Ints(word << (24 - 8 * byte)) >> 24; }

// Makes the compiler load again what it has loaded before, which is cheaper than the spills of keeping it.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

#ifdef X86

// Keeps a running sum in order. Left free, GCC computes every term first and spills them all.
template <class Vector>
INLINE void pin(Vector& value) {
  asm volatile("" : "+v"(value));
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

#else  // The same operations for any processor.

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

#endif

// Each word's sum of unsigned codes times signed bytes of x: in 32 bits where one instruction does that, and
// otherwise as two sums of 16 bits. A scale is in the form that multiplies such a sum.
#if defined(__AVX512VNNI__)

constexpr bool kWideDots = true;
using Dots = Ints;
using Scales = Ints;

INLINE Dots add_dots(Dots dots, Words codes, Words x) {
  return Dots(_mm512_dpbusd_epi32(Register(dots), Register(codes), Register(x)));
}

template <bool kSigned>
INLINE Scales byte_scale(Words word, int byte) {
  return kSigned ? signed_byte(word, byte) : unsigned_byte(word, byte);
}

INLINE Ints scale_dots(Dots dots, Scales scale) { return dots * scale; }

#else

constexpr bool kWideDots = false;
using Dots = UShorts;
using Scales = Shorts;

INLINE Dots add_dots(Dots dots, Words codes, Words x) { return dots + multiply_pairs(codes, x); }

template <bool kSigned>
INLINE Scales byte_scale(Words word, int byte) {
  return spread_byte<kSigned>(word, byte);
}

INLINE Ints scale_dots(Dots dots, Scales scale) { return scale_pairs(dots, scale); }

#endif

// The longest table of shorts that is faster to search with permutations than with a load for each lane.
#if defined(__AVX512BW__)
constexpr int kMostPermuted = 512;
#else
constexpr int kMostPermuted = 0;
#endif

// Each short's entry of such a table.
template <int kEntries>
INLINE Words permute_shorts(const uint16_t* table, Words indices) {
#if defined(__AVX512BW__)
  if constexpr (kEntries == 64) {
    return Words(_mm512_permutex2var_epi16(load<Register>(table), Register(indices), load<Register>(table + 32)));
  } else {
    constexpr int kHalf = kEntries / 2;
    const Words low = permute_shorts<kHalf>(table, indices), high = permute_shorts<kHalf>(table + kHalf, indices);
    const __mmask32 is_high = _mm512_test_epi16_mask(Register(indices), _mm512_set1_epi16(kHalf));
    return Words(_mm512_mask_blend_epi16(is_high, Register(low), Register(high)));
  }
#else
  __builtin_trap();
#endif
}

// Moves a field of `count` bits within every byte, and clears the rest.
INLINE Words field(Words word, int from, int count, int to = 0) {
  const uint32_t mask = 0x01010101u * ((1u << count) - 1);
#if defined(__AVX2__) && !defined(__AVX512BW__)
  // AVX2 can mask straight from memory but not shift, so the compiler is kept from reordering the two.
  word &= mask << from;
  asm("" : "+x"(word));
  return from >= to ? word >> (from - to) : word << (to - from);
#else
  return (from >= to ? word >> (from - to) : word << (to - from)) & (mask << to);
#endif
}

template <bool kSigned>
INLINE Floats byte_value(Words word, int byte) {
  return to_floats(kSigned ? signed_byte(word, byte) : unsigned_byte(word, byte));
}

INLINE Floats high_half(Words word) { return low_half(word >> 16); }
INLINE Floats load_floats(const float* from) { return load<Floats>(from); }

#if defined(__clang__)
#define SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

using EachLane = std::make_integer_sequence<int, kLanes>;

// Each lane's entry of a table, where lane i's index lies 4i bytes past `indices`. Plain loads beat the gather
// instructions, which many processors run slowly.
template <class Index, int... kLane>
INLINE Words gather(const uint32_t* table, const Index* indices, std::integer_sequence<int, kLane...>) {
  return Words{table[indices[4 / sizeof(Index) * kLane]]...};
}

// Entries of two words for lanes 0, 1, 4, 5 and so on.
template <class Index, int... kEntry>
INLINE Longs gather_half(const uint32_t* table, const Index* indices, std::integer_sequence<int, kEntry...>) {
  return Longs{load<uint64_t>(table + size_t{2} * indices[4 / sizeof(Index) * (kEntry / 2 * 4 + kEntry % 2)])...};
}

// Both words of each lane's entry. They are loaded in the order that lets no shuffle leave its 16 bytes.
template <class Index, int... kLane>
INLINE void gather_pairs(const uint32_t* table, const Index* indices, Words (&words)[2],
                         std::integer_sequence<int, kLane...>) {
  constexpr std::make_integer_sequence<int, kLanes / 2> entries;
  const Floats a = Floats(gather_half(table, indices, entries));
  const Floats b = Floats(gather_half(table, indices + 8 / sizeof(Index), entries));
  words[0] = Words(SHUFFLE((kLane / 4 * 4 + kLane % 2 * 2 + (kLane & 2 ? kLanes : 0))...));
  words[1] = Words(SHUFFLE((kLane / 4 * 4 + kLane % 2 * 2 + (kLane & 2 ? kLanes : 0) + 1)...));
}

// Exchanges the off-diagonal runs of kRun lanes between two rows.
template <int kRun, int... kLane>
INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats first = SHUFFLE((kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  b = SHUFFLE((kLane & kRun ? kLanes + kLane : kLane + kRun)...);
  a = first;
}

#undef SHUFFLE

template <int kRun = kLanes / 2>
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) exchange<kRun>(rows[i], rows[i | kRun], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

}  // namespace tljax
