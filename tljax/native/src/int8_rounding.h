// Activations rounded to int8, one scale for each block of the weight's format.
#pragma once

#include "dots.h"
#include "formats.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

// VNNI takes signed codes as unsigned ones, 128 higher.
template <class F>
constexpr int kLift = kWideDots && !kSignedCodes && F::kSigned ? 128 : 0;

// A group's dot starts at -centre * sum(x). In 16 bits it may wrap on the way to its true value, which fits
// only if codes of five or six bits are centred on zero.
template <class F>
constexpr int kCentre = F::kBits == 5 ? 16 : F::kOffset + kLift<F>;

// The values in one dot. Codes of seven bits fill 16 bits after eight, so their groups take several.
template <class F>
constexpr int kSummed = F::kBits == 7 && !kWideDots ? 8 : F::kGroup;

template <class F>
struct RoundedBlock {
  int8_t values[F::kValues];
  float scale;
  float sums[F::kBiased ? kGroups<F> : 1];
  uint32_t centring[kCentre<F> ? F::kValues / kSummed<F> : 1];

  INLINE Dots starting_dots(int i) const { return Dots(splat(kCentre<F> ? centring[i] : 0u)); }

  void round(const float* __restrict x) {
    // Compared as integers, a NaN is the largest magnitude, so it reaches the result through the scale.
    int32_t largest_bits = 0;
    for (int i = 0; i < F::kValues; ++i) largest_bits = std::max(largest_bits, load<int32_t>(x + i) & 0x7fffffff);
    const float largest = load<float>(&largest_bits), inverse = 127 / std::max(largest, 1e-35f);
    scale = largest / 127;
    for (int i = 0; i < F::kValues; ++i) {
      const float shifted = x[i] * inverse + 0x1.8p23f;  // Leaves the nearest integer in the low bits.
      values[i] = int8_t(load<uint32_t>(&shifted));
    }
    if constexpr (kSummed<F> < F::kGroup) {
      static_assert(kSummed<F> == 8 && !F::kBiased);
      for (int i = 0; i < F::kValues / 8; ++i) {
        const int8_t* eight = values + 8 * i;
        centre(i, eight[0] + eight[1] + eight[4] + eight[5], eight[2] + eight[3] + eight[6] + eight[7]);
      }
    } else if constexpr (F::kBiased || kCentre<F>) {
      for (int g = 0; g < kGroups<F>; ++g) sum_group(g);
    }
  }

 private:
  // From the sums of the values that meet each word's first two codes, and its last two.
  INLINE void centre(int i, int first, int second) {
    if constexpr (kWideDots) centring[i] = -kCentre<F> * (first + second);
    else centring[i] = uint16_t(-kCentre<F> * first) | uint32_t(-kCentre<F> * second) << 16;
  }

  INLINE void sum_group(int g) {
    typedef int16_t Eight __attribute__((vector_size(16)));
    typedef uint16_t UEight __attribute__((vector_size(16)));
    Eight pairs{};
    for (int i = 0; i < F::kGroup; i += 16) {
      const Eight bytes = load<Eight>(values + g * F::kGroup + i);
      pairs += (Eight(UEight(bytes) << 8) >> 8) + (bytes >> 8);
    }
    const int first = pairs[0] + pairs[2] + pairs[4] + pairs[6], second = pairs[1] + pairs[3] + pairs[5] + pairs[7];
    if constexpr (F::kBiased) sums[g] = scale * (first + second);
    if constexpr (kCentre<F> != 0) centre(g, first, second);
  }
};

// Stored span by span and then row by row, in the order that the product reads.
template <class F>
struct RoundedRows {
  static constexpr int kBlocksInSpan = kSpan / F::kValues;

  explicit RoundedRows(const Input& x)
      : count(x.count), stored(count == 1 ? 1 : ceil_div(count, kTogether) * kTogether) {
    blocks = shared_scratch().get<RoundedBlock<F>>(ceil_div(x.width, kSpan) * stored * kBlocksInSpan);
    parallel_for(ceil_div(count, kTogether), 16 * count * x.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * kTogether; row < end * kTogether; row += kTogether) {
        for (int64_t i = 0; i < x.width; i += F::kValues) {
          RoundedBlock<F>* block = at(i / kSpan, row) + i % kSpan / F::kValues;
          block->round(x[row] + i);
          if (kTogether == 1 || count == 1) continue;
          block[kBlocksInSpan].round(x[std::min(row + 1, count - 1)] + i);
          interleave(block->values, block[kBlocksInSpan].values);
        }
      }
    });
  }
  RoundedBlock<F>* at(int64_t span, int64_t row) const { return blocks + (span * stored + row) * kBlocksInSpan; }

  RoundedBlock<F>* blocks;
  int64_t count, stored;

 private:
#ifdef SQUARES
  static constexpr int kTogether = 2;
#else
  static constexpr int kTogether = 1;
#endif

  // Leaves in every 16 bytes eight values of each row, as squares take them.
  static void interleave(int8_t* first, int8_t* second) {
    for (int i = 0; i < F::kValues; i += 16) std::swap_ranges(first + i + 8, first + i + 16, second + i);
  }
};

}  // namespace tljax
