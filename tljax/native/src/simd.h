// The few operations on vectors that C++ operators do not give.
#pragma once

#include "vectors.h"

#if defined(X86)
#include "simd_x86.h"
#elif defined(NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

namespace tljax {

// The longest table of shorts that is faster to search with permutations than with a load for each lane.
#if defined(__AVX512BW__)
constexpr int kMostPermuted = 512;
#else
constexpr int kMostPermuted = 0;
#endif

// Each short's entry of such a table.
template <int kEntries>
INLINE Words permute_shorts([[maybe_unused]] const uint16_t* table, [[maybe_unused]] Words indices) {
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
#elif defined(NEON)
  // Bytes shift by themselves here, so a field at the top needs no mask.
  const Bytes moved = from >= to ? Bytes(word) >> uint8_t(from - to) : Bytes(word) << uint8_t(to - from);
  return from + count == 8 && to == 0 ? Words(moved) : Words(moved) & (mask << to);
#else
  return (from >= to ? word >> (from - to) : word << (to - from)) & (mask << to);
#endif
}

template <bool kSigned>
INLINE Ints byte_of(Words word, int byte) {
  return kSigned ? signed_byte(word, byte) : unsigned_byte(word, byte);
}

template <bool kSigned>
INLINE Floats byte_value(Words word, int byte) {
  return to_floats(byte_of<kSigned>(word, byte));
}

INLINE Floats high_half(Words word) { return low_half(word >> 16); }
INLINE Floats load_floats(const float* from) { return load<Floats>(from); }

INLINE Floats load_floats(const BFloat* from) {
#if defined(__AVX512BW__)
  return Floats(Words(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
#elif defined(__AVX2__)
  return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
#else
  typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
  return Floats(__builtin_convertvector(load<Narrow>(from), Words) << 16);
#endif
}

// To the nearest, and to even on a tie. A NaN is cut instead, since rounding could carry it into the sign.
INLINE BFloat to_bfloat(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  return BFloat(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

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

template <int kRun, int... kLane>
INLINE Ints swap_runs(Ints a, std::integer_sequence<int, kLane...>) {
  const Ints b = a;
  return SHUFFLE((kLane ^ kRun)...);
}

#undef SHUFFLE

template <int kRun = kLanes / 2>
INLINE int32_t largest_lane(Ints values) {
  const Ints others = swap_runs<kRun>(values, EachLane{}), larger = values > others ? values : others;
  if constexpr (kRun > 1) return largest_lane<kRun / 2>(larger);
  else return larger[0];
}

template <int kRun = kLanes / 2>
INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) exchange<kRun>(rows[i], rows[i | kRun], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

}  // namespace tljax
