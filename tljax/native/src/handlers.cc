// The entry points that XLA calls. Each checks its operands before a kernel touches them.
// This file is compiled once for each instruction set.
#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <vector>

#include "attention.h"
#include "qmatmul.h"
#include "xla/ffi/api/ffi.h"

namespace tljax {
namespace {

namespace ffi = xla::ffi;
using Matrix = ffi::BufferR2<ffi::F32>;
using Tiles = ffi::BufferR3<ffi::U32>;
using Heads = ffi::BufferR4<ffi::F32>;
using Table = ffi::BufferR3<ffi::F32>;
using Indices = ffi::BufferR1<ffi::S32>;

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
bool view_weights(Tiles tiles, int type, const Output& narrow, const Output& wide, Weights& w) {
  const auto shape = tiles.dimensions();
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
    for (const Product *run = products.data(), *last = run + products.size(); run != last;) {
      const Product* end = std::find_if(run, last, [&](const Product& p) { return p.type != run->type; });
      with_format(run->type, [&](auto tag) {
        forward<typename decltype(tag)::Format>(read_only(rows_of(x)), run, end, int8);
      });
      run = end;
    }
  });
}

ffi::Error qmatmul_backward(Matrix g, Tiles tiles, ffi::Result<Matrix> result, int32_t type) {
  Weights w;
  if (!view_weights(tiles, type, rows_of(*result), rows_of(g), w) || w.n == 0) return misfit();
  SpanDecoder decode = nullptr;
  with_format(type, [&](auto tag) { decode = decode_span<typename decltype(tag)::Format>; });
  return in_turn([&] { backward(read_only(rows_of(g)), w, decode, rows_of(*result)); });
}

bool has_shape(ffi::Span<const int64_t> shape, std::initializer_list<int64_t> expected) {
  return std::equal(shape.begin(), shape.end(), expected.begin(), expected.end());
}

// The cache's operands are aliased to its results.
ffi::Error attend(Heads q, Heads k, Heads v, Table cos, Table sin, Indices slots, Indices starts, ffi::AnyBuffer,
                  ffi::AnyBuffer, ffi::Result<Heads> out, ffi::Result<ffi::AnyBuffer> keys,
                  ffi::Result<ffi::AnyBuffer> values, bool interleaved) {
  const auto size = q.dimensions(), room = values->dimensions();
  if (room.size() != 4) return misfit();
  const AttentionShape s{size[0], size[1], size[2], room[1], size[3], room[2]};
  const bool half = keys->element_type() == ffi::F16;
  const bool valid = q.element_count() > 0 && s.kv_heads > 0 && s.heads % s.kv_heads == 0 && s.capacity % kPage == 0 &&
                     has_shape(k.dimensions(), {s.batch, s.length, s.kv_heads, s.dim}) &&
                     has_shape(v.dimensions(), {s.batch, s.length, s.kv_heads, s.dim}) &&
                     has_shape(cos.dimensions(), {s.batch, s.length, s.dim / 2}) && s.dim % 2 == 0 &&
                     has_shape(sin.dimensions(), {s.batch, s.length, s.dim / 2}) &&
                     has_shape(out->dimensions(), {s.batch, s.length, s.heads, s.dim}) &&
                     has_shape(keys->dimensions(), {room[0], s.kv_heads, s.capacity / kPage, s.dim, kPage}) &&
                     has_shape(slots.dimensions(), {s.batch}) && has_shape(starts.dimensions(), {s.batch}) &&
                     room[3] == s.padded_dim() && values->element_type() == keys->element_type() &&
                     (half || keys->element_type() == ffi::F32);
  if (!valid) return misfit();
  for (int64_t b = 0; b < s.batch; ++b) {
    const int64_t slot = slots.typed_data()[b], start = starts.typed_data()[b];
    if (slot < 0 || slot >= room[0] || start < 0 || start + s.length > s.capacity) {
      return ffi::Error::InvalidArgument("tljax: a position lies outside the attention cache");
    }
  }
  const auto run = [&](auto element) {
    using Element = decltype(element);
    CachedAttention<Element>{s, interleaved, q.typed_data(), k.typed_data(), v.typed_data(),
                             cos.typed_data(), sin.typed_data(), slots.typed_data(), starts.typed_data(),
                             static_cast<Element*>(keys->untyped_data()),
                             static_cast<Element*>(values->untyped_data()), out->typed_data()}
        .run();
  };
  return in_turn([&] { half ? run(Half{}) : run(float{}); });
}

// Leaves its results untouched, so that the system commits their pages only as they fill.
ffi::Error reserve([[maybe_unused]] ffi::RemainingRets results) {
#ifdef MADV_NOHUGEPAGE
  // Where huge pages are the default, one token in each head would commit the whole cache.
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (!result.has_value()) return misfit();
    const uintptr_t start = uintptr_t(result.value()->untyped_data()), offset = start % sysconf(_SC_PAGESIZE);
    madvise((void*)(start - offset), result.value()->size_bytes() + offset, MADV_NOHUGEPAGE);
  }
#endif
  return ffi::Error::Success();
}

}  // namespace
}  // namespace tljax

#pragma GCC visibility push(default)

using namespace tljax;

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_qmatmul, qmatmul,
                              ffi::Ffi::Bind().Arg<Matrix>().RemainingArgs().RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("types").Attr<bool>("int8"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_qmatmul_backward, qmatmul_backward,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<Tiles>().Ret<Matrix>().Attr<int32_t>("type"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attend, attend,
                              ffi::Ffi::Bind().Arg<Heads>().Arg<Heads>().Arg<Heads>().Arg<Table>().Arg<Table>()
                                  .Arg<Indices>().Arg<Indices>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                                  .Ret<Heads>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<bool>("interleaved"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_reserve, reserve, ffi::Ffi::Bind().RemainingRets());

extern "C" void tljax_set_threads(int threads) { Pool::get().threads = threads; }

// An index into INSTRUCTION_SETS in library.py. Only the portable library is asked.
extern "C" int tljax_widest_instruction_set() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")
             ? 2
             : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop
