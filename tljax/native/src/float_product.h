// x @ w.T and g @ w in float32, for many rows: decode a panel of weights into cache, and run a blocked
// matmul on it. Each output is summed by one thread in a fixed order, so the thread count never shows.
#pragma once

#include "float_decoding.h"
#include "microkernel.h"

namespace tljax {

// A block of rows, its sums and a panel fit in 512 KB of second-level cache.
constexpr int kFloatRowBlock = 192, kForwardColumns = 128, kBackwardDepth = 128;

// Rows cut into pieces of kDepth values, stored so that the product reads them as one stream.
template <int kDepth>
struct PackedRows {
  // The padding keeps the rows from competing for one cache set.
  static constexpr int kStride = kDepth + 16;

  explicit PackedRows(const Input& x) : count(x.count), block(even_part(count, kFloatRowBlock, kFloatRows)) {
    data = shared_scratch().get<float>(ceil_div(x.width, kDepth) * count * kStride);
    parallel_for(count, 8 * count * x.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t i = 0; i < x.width; i += kDepth) {
          std::copy_n(x[row] + i, std::min<int64_t>(kDepth, x.width - i), data + (i / kDepth * count + row) * kStride);
        }
      }
    });
  }

  int64_t blocks() const { return ceil_div(count, block); }
  int64_t rows_in(int64_t index) const { return std::min(block, count - index * block); }

  // sums += one piece of a block of rows, times panel[:depth].
  __attribute__((noinline)) void multiply(int64_t index, int64_t piece, const Strip* panel, int depth,
                                          Strip* sums) const {
    const float* a = data + (piece * count + index * block) * kStride;
    for (int64_t left = rows_in(index); left > 0; left -= kFloatRows, a += kFloatRows * kStride, sums += kFloatRows) {
      with_constant<kFloatRows>(left, [&](auto r) {
        const Upcoming next{a + r() * kStride, int(ceil_div(4 * r() * kStride, kDepth))};
        multiply_add<r()>(a, kStride, reinterpret_cast<const float*>(panel), kStrip, depth, next, sums);
      });
    }
  }

  // Writes a block's sums, which lie strip after strip.
  void store(int64_t index, const Strip* sums, int64_t first_strip, int64_t strips, const Output& out) const {
    for (int64_t row = 0, rows = rows_in(index); row < rows; ++row) {
      for (int64_t s = 0; s < strips; ++s) {
        store_strip(out, index * block + row, (first_strip + s) * kStrip, sums[s * block + row]);
      }
    }
  }

  float* data;
  int64_t count, block;
};

inline void float_forward(const PackedRows<kSpan>& x, const Weights& w, SpanDecoder decode, const Output& out) {
  // A few rows are bound by memory, and read it best one strip at a time.
  const int64_t most_strips = x.count <= 24 ? 1 : kForwardColumns / kStrip;
  parallel_for(x.blocks() * w.strips(), x.count * w.n * w.k, [&](int64_t begin, int64_t end) {
    Strip *panel = thread_scratch().get<Strip>(kSpan + most_strips * x.block), *sums = panel + kSpan;
    while (begin < end) {
      const int64_t block = begin / w.strips(), first = begin % w.strips();
      const int64_t strips = std::min({most_strips, end - begin, w.strips() - first});
      std::fill_n(sums, strips * x.block, Strip{});
      for (int64_t span = 0; span * kSpan < w.k; ++span) {
        for (int64_t s = 0; s < strips; ++s) {
          decode(w, first + s, span, panel);
          x.multiply(block, span, panel, std::min<int64_t>(kSpan, w.k - span * kSpan), sums + s * x.block);
        }
      }
      x.store(block, sums, first, strips, out);
      begin += strips;
    }
  });
}

// Turns a strip of weight rows, decoded along k, into rows of the panels that hold a strip of k each.
inline void transpose_strip(const Strip* decoded, int64_t strips, Strip* panels) {
  for (int64_t i = 0; i < 2 * strips; ++i) {
    for (int half = 0; half < 2; ++half) {
      Floats square[kLanes];
      UNROLLED for (int j = 0; j < kLanes; ++j) square[j] = decoded[i * kLanes + j].half[half];
      transpose(square);
      Strip* rows = panels + i / 2 * kBackwardDepth + half * kLanes;
      UNROLLED for (int j = 0; j < kLanes; ++j) rows[j].half[i % 2] = square[j];
    }
  }
}

inline void float_backward(const PackedRows<kBackwardDepth>& g, const Weights& w, SpanDecoder decode,
                           const Output& out) {
  constexpr int kStripsInSpan = kSpan / kStrip;
  const int64_t spans = ceil_div(w.k, kSpan);
  parallel_for(g.blocks() * spans, g.count * w.n * w.k, [&](int64_t begin, int64_t end) {
    Strip* decoded = thread_scratch().get<Strip>(kSpan + kStripsInSpan * (kBackwardDepth + g.block));
    Strip *panels = decoded + kSpan, *sums = panels + kStripsInSpan * kBackwardDepth;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task % g.blocks(), span = task / g.blocks();
      const int64_t strips = ceil_div(std::min<int64_t>(kSpan, w.k - span * kSpan), kStrip);
      std::fill_n(sums, strips * g.block, Strip{});
      for (int64_t first = 0; first < w.n; first += kBackwardDepth) {
        const int depth = std::min<int64_t>(kBackwardDepth, w.n - first);
        for (int row = 0; row < depth; row += kStrip) {
          decode(w, (first + row) / kStrip, span, decoded);
          transpose_strip(decoded, strips, panels + row);
        }
        for (int64_t s = 0; s < strips; ++s) {
          g.multiply(block, first / kBackwardDepth, panels + s * kBackwardDepth, depth, sums + s * g.block);
        }
      }
      g.store(block, sums, span * kStripsInSpan, strips, out);
    }
  });
}

}  // namespace tljax
