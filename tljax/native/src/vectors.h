// Vectors of the target's native width.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
// GCC 12 takes the deliberately undefined vectors in its own AVX-512 header for uninitialized ones.
#pragma GCC diagnostic push
#if __GNUC__ == 12 && defined(__AVX512F__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__ARM_FEATURE_DOTPROD)
#define NEON
#include <arm_neon.h>
#endif

// With i8mm, one instruction gives a 2 x 2 square of sums.
#if defined(NEON) && defined(__ARM_FEATURE_MATMUL_INT8)
#define SQUARES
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
enum class BFloat : uint16_t {};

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

}  // namespace tljax
