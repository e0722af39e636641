// The entry points that XLA calls. Each checks its operands before a kernel touches them.
// This file is compiled once for each instruction set.
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <new>
#include <numeric>
#include <vector>

#include "attention.h"
#include "convolution.h"
#include "delta_rule.h"
#include "experts.h"
#include "flash_attention.h"
#include "low_rank.h"
#include "padding.h"
#include "probe.h"
#include "processor.h"
#include "qmatmul.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace tljax {
namespace {

namespace ffi = xla::ffi;
using Matrix = ffi::BufferR2<ffi::F32>;
using Tiles = ffi::BufferR3<ffi::U32>;
using Stack = ffi::BufferR4<ffi::U32>;
using Array = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

template <class Body>
ffi::Error in_turn(Body body) {
  try {
    std::lock_guard<std::mutex> turn(Pool::get().turn);
    body();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "tljax: out of memory in the native kernel");
  }
}

Output rows_of(Matrix matrix) { return {matrix.typed_data(), matrix.dimensions()[0], matrix.dimensions()[1]}; }
Input read_only(const Output& rows) { return {rows.data, rows.count, rows.width}; }

// The weights that map rows of `narrow` [m, k] to rows of `wide` [m, n], if the tiles are such.
// Of a stack, they are the first matrix.
template <class Buffer>
bool view_weights(Buffer tiles, int type, const Output& narrow, const Output& wide, Weights& w) {
  const int64_t* shape = tiles.dimensions().end() - 3;
  w = {tiles.typed_data(), wide.width, narrow.width, shape[1]};
  bool valid = false;
  with_format(type, [&](auto tag) { valid = fits<typename decltype(tag)::Format>(w); });
  return valid && shape[0] == ceil_div(w.n, kTileRows) && shape[2] == kTileRows && w.k > 0 &&
         narrow.count == wide.count && wide.count > 0;
}

ffi::Error misfit() { return ffi::Error::InvalidArgument("tljax: the operands' shapes or types do not fit"); }

ffi::Error qmatmul(Matrix x, ffi::RemainingArgs weights, ffi::RemainingRets results, ffi::Span<const int32_t> types,
                   bool int8) {
  std::vector<Product> products(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    auto tiles = weights.get<Tiles>(i);
    auto result = results.get<Matrix>(i);
    if (!tiles.has_value() || !result.has_value()) return misfit();
    products[i] = {types[i], {}, rows_of(*result.value())};
    if (!view_weights(tiles.value(), types[i], rows_of(x), products[i].out, products[i].w)) return misfit();
  }
  return in_turn([&] {
    const Unpadded rows(read_only(rows_of(x)));
    for (Product& p : products) p.out.count = rows.real.count;
    if (rows.real.count) forward(rows.real, products, int8);
    for (const Product& p : products) rows.spread(p.out);
  });
}

ffi::Error qmatmul_backward(Matrix g, Tiles tiles, ffi::Result<Matrix> result, int32_t type, bool rounded) {
  Weights w;
  if (!view_weights(tiles, type, rows_of(*result), rows_of(g), w) || w.n == 0) return misfit();
  return in_turn([&] {
    const Unpadded rows(read_only(rows_of(g)));
    const Output out = rows_of(*result).slice(0, rows.real.count);
    if (out.count) backward(rows.real, w, span_decoder(type), rounded, out);
    rows.spread(out);
  });
}

// `experts` [m, used] names a matrix of each stack for each row of the results [m * used, n].
ffi::Error experts_forward(Matrix x, ffi::BufferR2<ffi::S32> experts, ffi::RemainingArgs stacks,
                           ffi::RemainingRets results, ffi::Span<const int32_t> types, bool int8) {
  const int64_t choices = experts.element_count(), used = experts.dimensions()[1];
  std::vector<Product> products(types.size());
  int64_t count = 0;
  for (size_t i = 0; i < types.size(); ++i) {
    auto stack = stacks.get<Stack>(i);
    auto result = results.get<Matrix>(i);
    if (!stack.has_value() || !result.has_value() || (i && count != stack.value().dimensions()[0])) return misfit();
    count = stack.value().dimensions()[0];
    products[i] = {types[i], {}, rows_of(*result.value())};
    const Output chosen{nullptr, choices, x.dimensions()[1]};
    if (!view_weights(stack.value(), types[i], chosen, products[i].out, products[i].w)) return misfit();
  }
  if (experts.dimensions()[0] != x.dimensions()[0] || products.empty()) return misfit();
  return in_turn([&] { Routing(experts.typed_data(), choices, count).forward(read_only(rows_of(x)), used, products, int8); });
}

ffi::Error experts_backward(Matrix g, ffi::BufferR1<ffi::S32> experts, Stack stack, ffi::Result<Matrix> result,
                            int32_t type, bool rounded) {
  Weights w;
  const int64_t choices = experts.element_count();
  if (!view_weights(stack, type, rows_of(*result), rows_of(g), w) || !w.n || choices != g.dimensions()[0]) return misfit();
  return in_turn([&] {
    Routing(experts.typed_data(), choices, stack.dimensions()[0])
        .backward(read_only(rows_of(g)), w, span_decoder(type), rounded, rows_of(*result));
  });
}

template <class Buffer>
int64_t size_from_end(const Buffer& buffer, size_t axis) {
  const auto shape = buffer.dimensions();
  return axis <= shape.size() ? shape[shape.size() - axis] : 0;
}

// Whether the buffer holds `batch` arrays of this shape, under any leading axes.
template <class Buffer>
bool holds(const Buffer& buffer, int64_t batch, std::initializer_list<int64_t> shape) {
  size_t axis = shape.size();
  for (int64_t size : shape) {
    if (size_from_end(buffer, axis--) != size) return false;
    batch *= size;
  }
  return int64_t(buffer.element_count()) == batch;
}

// Without k and v the cache is only read. `rest` may hold the sinks.
ffi::Error run_attention(Array q, const Array* k, const Array* v, Array cos, Array sin, Indices starts, Indices counts,
                         ffi::AnyBuffer keys, ffi::AnyBuffer values, ffi::RemainingArgs rest, Array out,
                         bool interleaved, float scale, int64_t window, float softcap) {
  const AttentionShape s{int64_t(starts.element_count()), size_from_end(q, 3),   size_from_end(q, 2),
                         size_from_end(values, 3),        size_from_end(q, 1),   size_from_end(cos, 1),
                         size_from_end(values, 2),        window};
  const ffi::DataType type = keys.element_type();
  const auto fits_new = [&](const Array* x) { return !x || holds(*x, s.batch, {s.length, s.kv_heads, s.dim}); };
  const bool valid = q.element_count() > 0 && s.kv_heads > 0 && s.heads % s.kv_heads == 0 && s.slots > 0 &&
                     s.slots % kPage == 0 && 2 * s.pairs <= s.dim && window >= 0 && scale > 0 && fits_new(k) &&
                     fits_new(v) && holds(q, s.batch, {s.length, s.heads, s.dim}) &&
                     holds(out, s.batch, {s.length, s.heads, s.dim}) && holds(counts, s.batch, {}) &&
                     holds(cos, s.batch, {s.length, s.pairs}) && holds(sin, s.batch, {s.length, s.pairs}) &&
                     holds(keys, s.batch, {s.kv_heads, s.slots / kPage, s.dim, kPage}) &&
                     holds(values, s.batch, {s.kv_heads, s.slots, s.padded_dim()}) &&
                     values.element_type() == type && (type == ffi::F16 || type == ffi::BF16 || type == ffi::F32);
  if (!valid) return misfit();
  const float* sinks = nullptr;
  if (!rest.empty()) {
    auto given = rest.get<Array>(0);
    if (rest.size() > 1 || !given.has_value() || !holds(given.value(), s.batch, {s.heads})) return misfit();
    sinks = given.value().typed_data();
  }
  for (int64_t b = 0; b < s.batch; ++b) {
    const int64_t start = starts.typed_data()[b], count = counts.typed_data()[b];
    const int64_t earlier = window ? std::min(start, window - 1) : start;
    if (count < 0 || count > s.length || (count && (start < 0 || earlier + count > s.slots))) {
      return ffi::Error::InvalidArgument("tljax: a position lies outside the attention cache");
    }
  }
  const auto run = [&](auto element) {
    using Element = decltype(element);
    CachedAttention<Element>{s, interleaved, scale, softcap, q.typed_data(), k ? k->typed_data() : nullptr,
                             v ? v->typed_data() : nullptr, sinks, cos.typed_data(), sin.typed_data(), starts.typed_data(),
                             counts.typed_data(), static_cast<Element*>(keys.untyped_data()),
                             static_cast<Element*>(values.untyped_data()), out.typed_data()}
        .run();
  };
  return in_turn([&] { type == ffi::F16 ? run(Half{}) : type == ffi::BF16 ? run(BFloat{}) : run(float{}); });
}

// The cache's operands are aliased to its results.
ffi::Error attend(Array q, Array cos, Array sin, Indices starts, Indices counts, ffi::AnyBuffer, ffi::AnyBuffer, Array k,
                  Array v, ffi::RemainingArgs rest, ffi::Result<Array> out, ffi::Result<ffi::AnyBuffer> keys,
                  ffi::Result<ffi::AnyBuffer> values, bool interleaved, float scale, int64_t window, float softcap) {
  return run_attention(q, &k, &v, cos, sin, starts, counts, *keys, *values, rest, *out, interleaved, scale, window,
                       softcap);
}

ffi::Error attend_shared(Array q, Array cos, Array sin, Indices starts, Indices counts, ffi::AnyBuffer keys,
                         ffi::AnyBuffer values, ffi::RemainingArgs rest, ffi::Result<Array> out, bool interleaved,
                         float scale, int64_t window, float softcap) {
  return run_attention(q, nullptr, nullptr, cos, sin, starts, counts, keys, values, rest, *out, interleaved, scale,
                       window, softcap);
}

// Fills in the sizes of `p`, and tells whether the operands and results of the forward pass agree with them.
bool measure(Array q, Array k, Array v, Array out, Array lse, flash::Problem& p) {
  if (std::min({q.dimensions().size(), k.dimensions().size(), v.dimensions().size()}) < 3) return false;
  p.batch = std::accumulate(q.dimensions().begin(), q.dimensions().end() - 3, int64_t{1}, std::multiplies<>());
  p.queries = size_from_end(q, 3), p.heads = size_from_end(q, 2), p.dim = size_from_end(q, 1);
  p.keys = size_from_end(v, 3), p.groups = size_from_end(v, 2), p.dim_v = size_from_end(v, 1);
  return p.groups > 0 && p.heads > 0 && p.heads % p.groups == 0 && p.window >= 0 && p.softcap >= 0 &&
         holds(k, p.batch, {p.keys, p.groups, p.dim}) && holds(v, p.batch, {p.keys, p.groups, p.dim_v}) &&
         holds(out, p.batch, {p.queries, p.heads, p.dim_v}) && holds(lse, p.batch, {p.heads, p.queries});
}

ffi::Error attention(Array q, Array k, Array v, Array sinks, ffi::Result<Array> out, ffi::Result<Array> lse, bool causal,
                     float scale, int64_t window, float softcap) {
  flash::Problem p{};
  p.causal = causal, p.scale = scale, p.window = window, p.softcap = softcap;
  if (!measure(q, k, v, *out, *lse, p) || !holds(sinks, p.batch, {p.heads})) return misfit();
  return in_turn([&] {
    flash::Forward{p, q.typed_data(), k.typed_data(), v.typed_data(), sinks.typed_data(), out->typed_data(),
                   lse->typed_data()}
        .run();
  });
}

ffi::Error attention_backward(Array q, Array k, Array v, Array out, Array lse, Array g, ffi::Result<Array> dq,
                              ffi::Result<Array> dk, ffi::Result<Array> dv, bool causal, float scale, int64_t window,
                              float softcap) {
  flash::Problem p{};
  p.causal = causal, p.scale = scale, p.window = window, p.softcap = softcap;
  const auto alike = [](const Array& a, const Array& b) { return a.dimensions() == b.dimensions(); };
  if (!measure(q, k, v, out, lse, p) || !alike(g, out) || !alike(*dq, q) || !alike(*dk, k) || !alike(*dv, v)) return misfit();
  return in_turn([&] {
    flash::Backward{p, q.typed_data(), k.typed_data(), v.typed_data(), out.typed_data(), lse.typed_data(), g.typed_data(),
                    dq->typed_data(), dk->typed_data(), dv->typed_data()}
        .run();
  });
}

// The state's operand is aliased to its result.
ffi::Error delta_rule(Array q, Array k, Array v, Array log_decay, Array beta, Array, ffi::Result<Array> out,
                      ffi::Result<Array> state) {
  const int64_t length = size_from_end(v, 3), heads = size_from_end(v, 2), value_dim = size_from_end(v, 1);
  const int64_t key_dim = size_from_end(k, 1);
  if (v.element_count() == 0 || length * heads * value_dim * key_dim == 0) return misfit();
  const int64_t batch = v.element_count() / (length * heads * value_dim);
  const bool valid = holds(q, batch, {length, heads, key_dim}) && holds(k, batch, {length, heads, key_dim}) &&
                     holds(log_decay, batch, {length, heads}) && holds(beta, batch, {length, heads}) &&
                     holds(*out, batch, {length, heads, value_dim}) && holds(*state, batch, {heads, key_dim, value_dim});
  if (!valid) return misfit();
  return in_turn([&] {
    DeltaRule{batch, length, heads, key_dim, value_dim, q.typed_data(), k.typed_data(), v.typed_data(),
              log_decay.typed_data(), beta.typed_data(), state->typed_data(), out->typed_data()}
        .run();
  });
}

ffi::Error causal_conv1d(Array x, Array weight, Array history, ffi::Result<Array> out) {
  const int64_t length = size_from_end(x, 2), channels = size_from_end(x, 1), size = size_from_end(weight, 1);
  if (length * channels * size == 0) return misfit();
  const int64_t batch = x.element_count() / (length * channels);
  const bool valid = holds(weight, batch, {channels, size}) && holds(history, batch, {size - 1, channels}) &&
                     holds(*out, batch, {length, channels});
  if (!valid) return misfit();
  return in_turn([&] {
    CausalConvolution{batch, length, channels, size, x.typed_data(), weight.typed_data(), history.typed_data(),
                      out->typed_data()}
        .run();
  });
}

// Any leading axes, as rows.
Output flat_rows(Array array) {
  const int64_t width = size_from_end(array, 1);
  return {array.typed_data(), width ? int64_t(array.element_count()) / width : 0, width};
}

ffi::Error unit_rows_of(Array x, Array eps, ffi::Result<Array> out) {
  const Input rows = read_only(flat_rows(x));
  if (!rows.count || !holds(eps, rows.count, {1}) || !holds(*out, rows.count, {rows.width})) return misfit();
  return in_turn([&] { unit_rows(rows, eps.typed_data(), flat_rows(*out)); });
}

ffi::Error row_dots_of(Array a, Array b, ffi::Result<Array> out) {
  const Input rows = read_only(flat_rows(a));
  if (!rows.count || !holds(b, rows.count, {rows.width}) || !holds(*out, rows.count, {1})) return misfit();
  return in_turn([&] { row_dots(rows, read_only(flat_rows(b)), out->typed_data()); });
}

// The first operand is aliased to the result.
ffi::Error add_low_rank_to(Array, Array narrow, Array wide, ffi::Result<Array> y) {
  const int64_t rows = size_from_end(*y, 2), width = size_from_end(*y, 1), rank = size_from_end(narrow, 1);
  if (rows * width * rank == 0) return misfit();
  const int64_t batch = y->element_count() / (rows * width);
  if (!holds(narrow, batch, {rows, rank}) || !holds(wide, batch, {rank, width})) return misfit();
  return in_turn([&] {
    for (int64_t b = 0; b < batch; ++b) {
      add_low_rank(read_only(flat_rows(narrow)).slice(b * rows, rows), wide.typed_data() + b * rank * width,
                   flat_rows(*y).slice(b * rows, rows));
    }
  });
}

// Fills its results with zeros, in fresh pages that the system commits only when they are written.
ffi::Error lazy_zeros(ffi::RemainingRets results) {
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) return misfit();
    char *start = static_cast<char*>(result.value()->untyped_data()), *end = start + result.value()->size_bytes();
    char *first = start + -uintptr_t(start) % page, *last = end - uintptr_t(end) % page;
    constexpr int kFresh = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (last - first < (1 << 16) || mmap(first, last - first, PROT_READ | PROT_WRITE, kFresh, -1, 0) == MAP_FAILED) {
      std::fill(start, end, 0);
      continue;
    }
#ifdef MADV_NOHUGEPAGE
    // Where huge pages are the default, one token in each head would commit the whole cache.
    madvise(first, last - first, MADV_NOHUGEPAGE);
#endif
    std::fill(start, first, 0);
    std::fill(last, end, 0);
  }
  return ffi::Error::Success();
}

auto attention_operands() {
  return ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Indices>().Arg<Indices>().Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>();
}

}  // namespace
}  // namespace tljax

#pragma GCC visibility push(default)

using namespace tljax;

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_qmatmul, qmatmul,
                              ffi::Ffi::Bind().Arg<Matrix>().RemainingArgs().RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("types").Attr<bool>("int8"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_qmatmul_backward, qmatmul_backward,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<Tiles>().Ret<Matrix>().Attr<int32_t>("type")
                                  .Attr<bool>("rounded"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_experts, experts_forward,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<ffi::BufferR2<ffi::S32>>().RemainingArgs()
                                  .RemainingRets().Attr<ffi::Span<const int32_t>>("types").Attr<bool>("int8"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_experts_backward, experts_backward,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<ffi::BufferR1<ffi::S32>>().Arg<Stack>().Ret<Matrix>()
                                  .Attr<int32_t>("type").Attr<bool>("rounded"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attend, attend,
                              attention_operands().Arg<Array>().Arg<Array>().RemainingArgs().Ret<Array>()
                                  .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<bool>("interleaved")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attend_shared, attend_shared,
                              attention_operands().RemainingArgs().Ret<Array>().Attr<bool>("interleaved")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attention, attention,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Ret<Array>()
                                  .Ret<Array>().Attr<bool>("causal").Attr<float>("scale").Attr<int64_t>("window")
                                  .Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attention_backward, attention_backward,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Array>().Ret<Array>().Ret<Array>().Ret<Array>().Attr<bool>("causal")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_delta_rule, delta_rule,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Array>().Ret<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_causal_conv1d, causal_conv1d,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_unit_rows, unit_rows_of, ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_row_dots, row_dots_of, ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_add_low_rank, add_low_rank_to,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_lazy_zeros, lazy_zeros, ffi::Ffi::Bind().RemainingRets());

extern "C" void tljax_set_threads(int threads) { Pool::get().threads = threads; }

// Only the portable library is asked.
extern "C" bool tljax_can_run(const char* instruction_set) { return can_run(instruction_set); }

// Writes the rows of `probe`, if `out` is not null, and gives their number.
extern "C" int tljax_probe(float* out) {
  std::lock_guard<std::mutex> turn(Pool::get().turn);
  return probe(out);
}

#pragma GCC visibility pop
