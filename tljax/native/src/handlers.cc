// The entry points that XLA calls. Each checks its operands before a kernel touches them.
// This file is compiled once for each instruction set.
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

#include "attention_handlers.h"
#include "experts.h"
#include "low_rank.h"
#include "operands.h"
#include "padding.h"
#include "probe.h"
#include "processor.h"
#include "qmatmul.h"
#include "recurrent_handlers.h"
#include "rounding.h"
#include "rounding_to_grids.h"
#include "rows.h"

namespace tljax {
namespace {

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

// Any leading axes, as rows.
Output flat_rows(Array array) {
  const int64_t width = size_from_end(array, 1);
  return {array.typed_data(), width ? int64_t(array.element_count()) / width : 0, width};
}

ffi::Error unit_rows_of(Array x, Array eps, ffi::Result<Array> out, bool centered) {
  const Input rows = read_only(flat_rows(x));
  if (!rows.count || !holds(eps, rows.count, {1}) || !holds(*out, rows.count, {rows.width})) return misfit();
  return in_turn([&] { unit_rows(rows, eps.typed_data(), centered, flat_rows(*out)); });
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

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_unit_rows, unit_rows_of,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Ret<Array>().Attr<bool>("centered"));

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
