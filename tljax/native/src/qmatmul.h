// Chooses the loop for a product by its activation mode and number of rows.
#pragma once

#include "float_product.h"
#include "int8_product.h"

namespace tljax {

struct Product {
  int type;
  Weights w;
  Output out;
};

// Rows packed at a time, which bounds the shared scratch memory at about 32 MB.
inline int64_t rows_per_pass(const Input& x) {
  return even_part(x.count, std::max<int64_t>(kFloatRowBlock / 2, (8 << 20) / x.width), kFloatRows);
}

// Drops the rows of zeros at the end of x, and writes their results. That makes a prompt's padding free.
inline Input without_padding(Input x, const Product* begin, const Product* end) {
  const auto is_zero = [](float value) { return value == 0; };
  while (x.count > 1 && std::all_of(x[x.count - 1], x[x.count], is_zero)) --x.count;
  for (const Product* p = begin; p != end; ++p) std::fill(p->out[x.count], p->out[p->out.count], 0.f);
  return x;
}

// x @ w.T for weights of one format, which share the prepared rows of x.
template <class F>
void forward(Input x, const Product* begin, const Product* end, bool int8) {
  const auto in_passes = [&](int64_t step, auto prepare, auto multiply) {
    for (int64_t first = 0; first < x.count; first += step) {
      const auto rows = prepare(x.slice(first, step));
      for (const Product* p = begin; p != end; ++p) multiply(rows, p->w, p->out.slice(first, step));
    }
  };
  if constexpr (!F::kFloat) {
    if (int8) {
      x = without_padding(x, begin, end);
      const auto round = [](const Input& rows) { return RoundedRows<F>(rows); };
      return in_passes(even_part(x.count, kInt8RowBlock, kInt8Rows), round, int8_forward<F>);
    }
  }
  if (x.count == 1) return in_passes(1, [](const Input& row) { return row.data; }, float_forward_one_row<F>);
  in_passes(
      rows_per_pass(x), [](const Input& rows) { return PackedRows<kSpan>(rows); },
      [](const auto& rows, const Weights& w, const Output& out) { float_forward(rows, w, decode_span<F>, out); });
}

inline void backward(const Input& g, const Weights& w, SpanDecoder decode, const Output& out) {
  for (int64_t first = 0, step = rows_per_pass(g); first < g.count; first += step) {
    float_backward(PackedRows<kBackwardDepth>(g.slice(first, step)), w, decode, out.slice(first, step));
  }
}

// Whether the words of a row are exactly those of k values.
template <class F>
bool fits(const Weights& w) {
  return (F::kFloat || w.k % F::kValues == 0) && w.words == ceil_div(ceil_div(w.k, F::kValues) * F::kBytes, 4);
}

}  // namespace tljax
