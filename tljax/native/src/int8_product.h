// x @ w.T with x rounded to int8. A row's result is the same whatever rows come with it.
#pragma once

#include "int8_blocks.h"
#include "int8_squares.h"
#include "microkernel.h"

namespace tljax {

template <class F>
Strip int8_row_times_strip(const RoundedBlock<F>* x, const Weights& w, int64_t strip) {
  const auto rows = w.halves(strip);
  Strip sums{};
  for (int64_t b = 0; b < w.k / F::kValues; ++b) {
    const PackedBlock<F> packed[2] = {{F(w, rows[0], b)}, {F(w, rows[1], b)}};
    BlockProduct<F, 1> product{x + b};
    for_each_group(packed[0].block, packed[1].block, [&](int g) INLINE_LAMBDA { product.add_group(packed, g); });
    product.finish(packed, &sums);
  }
  return sums;
}

// With a few rows, unpacking is too short a time to ask for the next weights in, so the products ask instead.
template <class F>
constexpr bool kProductsPrefetch = kLanes == 8 && !F::kLookedUp;

// `upcoming` steps once for each group.
template <class F, int R, class Unpacked>
__attribute__((noinline)) void add_unpacked(const Unpacked (*w)[2], int blocks, const RoundedBlock<F>* x,
                                            Strip* sums, [[maybe_unused]] Upcoming upcoming) {
  ROLLED for (int b = 0; b < (kGroups<F> > 1 ? 1 : blocks); ++b) {
    BlockProduct<F, R> product{x + b};
#ifdef SQUARES
    add_squares(w[b], product);
#else
    ROLLED for (int g = 0; g < kGroups<F>; ++g) {
      if constexpr (kProductsPrefetch<F>) {
        const uintptr_t ahead = uintptr_t(upcoming.start) + (b * kGroups<F> + g) * upcoming.step;
        constexpr int kLines = ceil_div(F::kBytes, 8 * kGroups<F>);
        UNROLLED for (int i = 0; i < kLines; ++i) {
          __builtin_prefetch((const void*)(ahead + 64 * i));
        }
      }
      product.add_group(w[b], g);
    }
#endif
    product.finish(w[b], sums);
    forget_loads();
  }
}

constexpr int kInt8Rows = 4, kInt8RowBlock = 128;
// From this many rows on, a FlippingBlock repays its longer unpacking.
[[maybe_unused]] constexpr int kFlippingRows = 8;

template <class F, class Unpacked = UnpackedBlock<F>>
void int8_rows_times_strip(const RoundedRows<F>& x, const Weights& w, int64_t strip, const Output& out) {
  constexpr int kBlocksInSpan = RoundedRows<F>::kBlocksInSpan;
  const auto rows = w.halves(strip);
  Unpacked unpacked[kBlocksInSpan][2];
  Strip sums[kInt8RowBlock];
  std::fill_n(sums, x.count, Strip{});
  constexpr int kSpanBytes = kBlocksInSpan * F::kBytes * kTileRows, kGroupsInSpan = kSpan / F::kGroup, kAhead = 6144;
  const int calls = ceil_div(x.count, kInt8Rows), step = ceil_div(kSpanBytes, kGroupsInSpan * calls);
  for (int64_t span = 0; span * kSpan < w.k; ++span) {
    const int blocks = std::min<int64_t>(kSpan, w.k - span * kSpan) / F::kValues;
    ROLLED for (int b = 0; b < blocks; ++b) {
      const int64_t index = span * kBlocksInSpan + b;
      const PackedBlock<F> packed[2] = {{F(w, rows[0], index)}, {F(w, rows[1], index)}};
      const auto unpack = [&](int g) INLINE_LAMBDA {
        UNROLLED for (int v = 0; v < 2; ++v) unpacked[b][v].unpack_group(packed[v], g);
      };
      for_each_group(packed[0].block, packed[1].block, unpack, !kProductsPrefetch<F> || calls == 1);
      UNROLLED for (int v = 0; v < 2; ++v) unpacked[b][v].unpack_scales(packed[v]);
    }
    for (int64_t row = 0; row < x.count; row += kInt8Rows) {
      const uintptr_t ahead = uintptr_t(rows[0]) + span * kSpanBytes + kAhead + row / kInt8Rows * kGroupsInSpan * step;
      with_constant<kInt8Rows>(x.count - row, [&](auto r) {
        add_unpacked<F, r()>(unpacked, blocks, x.at(span, row), sums + row, {(const void*)ahead, step});
      });
    }
  }
  for (int64_t row = 0; row < x.count; ++row) store_strip(out, row, strip * kStrip, sums[row]);
}

// x holds at most kInt8RowBlock rows.
template <class F>
void int8_forward(const RoundedRows<F>& x, const Weights& w, const Output& out) {
  parallel_for(w.strips(), x.count * w.n * w.k, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip) {
#ifdef X86
      if constexpr (F::kSigned && !kWideDots && kGroups<F> == 1) {
        if (x.count >= kFlippingRows) {
          int8_rows_times_strip<F, FlippingBlock<F>>(x, w, strip, out);
          continue;
        }
      }
#endif
      if (x.count == 1) store_strip(out, 0, strip * kStrip, int8_row_times_strip<F>(x.blocks, w, strip));
      else int8_rows_times_strip(x, w, strip, out);
    }
  });
}

}  // namespace tljax
