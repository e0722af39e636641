// Small products on every path of every format, by which library.py compares a build with the portable one.
#pragma once

#include <random>
#include <vector>

#include "qmatmul.h"

namespace tljax {

// The weight is square, so every row of results has this many values.
constexpr int kProbeSize = 256;

inline int probe(float* out) {
  constexpr int kRows = 5, kRowsOfFormat = 2 * (1 + 2 * kRows), kTypeIds = 64;
  std::minstd_rand random;
  std::vector<float> values(kRows * kProbeSize);
  // Whole numbers up to 127 in every block, which no build rounds differently.
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 32 ? int(random() % 255) - 127 : 127;
  std::vector<uint32_t> words(out ? kProbeSize * kProbeSize : 0), tiles(words.size());
  for (uint32_t& word : words) word = random(), word ^= random() << 16;

  int count = 0;
  for (int type = 0; type < kTypeIds; ++type) {
    int64_t row_words = 0;
    uint32_t finite = 0;
    const bool known = with_format(type, [&](auto tag) {
      using F = typename decltype(tag)::Format;
      row_words = kProbeSize / F::kValues * F::kBytes / 4;
      finite = std::is_same_v<F, MXFP4> ? 0x7f7f7f7f : 0xbfffbfff;  // No exponent has its top bit.
    });
    if (known) count += kRowsOfFormat;
    if (!known || !out) continue;
    for (int64_t i = 0; i < kProbeSize * row_words; ++i) tiles[i] = words[i] & finite;
    const Weights w{tiles.data(), kProbeSize, kProbeSize, row_words};
    const auto next = [&](int rows) { return Output{std::exchange(out, out + rows * kProbeSize), rows, kProbeSize}; };
    for (bool rounded : {false, true}) {
      for (int rows : {1, kRows}) forward({values.data(), rows, kProbeSize}, {{type, w, next(rows)}}, rounded);
      backward({values.data(), kRows, kProbeSize}, w, span_decoder(type), rounded, next(kRows));
    }
  }
  return count;
}

}  // namespace tljax
