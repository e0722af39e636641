// Chooses the loop for a product by its activation mode and number of rows.
#pragma once

#include "float_product.h"
#include "int16_product.h"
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

// x @ w.T for weights of one format, which share the prepared rows of x.
template <class F>
void forward(const Input& x, const Product* begin, const Product* end, bool int8) {
  const auto in_passes = [&](int64_t step, auto prepare, auto multiply) {
    for (int64_t first = 0; first < x.count; first += step) {
      const auto rows = prepare(x.slice(first, step));
      for (const Product* p = begin; p != end; ++p) multiply(rows, p->w, p->out.slice(first, step));
    }
  };
  if constexpr (!F::kFloat) {
    if (int8) {
      const auto round = [](const Input& rows) { return RoundedRows<F>(rows); };
      return in_passes(even_part(x.count, kInt8RowBlock, kInt8Rows), round, int8_forward<F>);
    }
  }
  if (x.count == 1) return in_passes(1, [](const Input& row) { return row.data; }, float_forward_one_row<F>);
  in_passes(
      rows_per_pass(x), [](const Input& rows) { return PackedRows<kSpan>(rows); },
      [](const auto& rows, const Weights& w, const Output& out) { float_forward(rows, w, decode_span<F>, out); });
}

// Only x86 multiplies shorts faster than floats, so elsewhere a gradient that may be rounded is not.
inline void backward(const Input& g, const Weights& w, SpanDecoder decode, [[maybe_unused]] bool rounded,
                     const Output& out) {
#ifdef X86
  if (rounded) {
    const int64_t step = even_part(g.count, std::max<int64_t>(2 * kStrip, (16 << 20) / g.width), kStrip);
    for (int64_t first = 0; first < g.count; first += step) {
      int16_backward(g.slice(first, step), w, decode, out.slice(first, step));
    }
    return;
  }
#endif
  for (int64_t first = 0, step = rows_per_pass(g); first < g.count; first += step) {
    float_backward(PackedRows<kBackwardDepth>(g.slice(first, step)), w, decode, out.slice(first, step));
  }
}

// The same for weights of any formats.
inline void forward(const Input& x, const std::vector<Product>& products, bool int8) {
  for (const Product *run = products.data(), *last = run + products.size(); run != last;) {
    const Product* end = std::find_if(run, last, [&](const Product& p) { return p.type != run->type; });
    with_format(run->type, [&](auto tag) { forward<typename decltype(tag)::Format>(x, run, end, int8); });
    run = end;
  }
}

inline SpanDecoder span_decoder(int type) {
  SpanDecoder decode = nullptr;
  with_format(type, [&](auto tag) { decode = decode_span<typename decltype(tag)::Format>; });
  return decode;
}

// Whether the words of a row are exactly those of k values.
template <class F>
bool fits(const Weights& w) {
  return (F::kFloat || w.k % F::kValues == 0) && w.words == ceil_div(ceil_div(w.k, F::kValues) * F::kBytes, 4);
}

}  // namespace tljax
