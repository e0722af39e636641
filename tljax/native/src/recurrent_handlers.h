// The entry points of recurrent layers.
#pragma once

#include "convolution.h"
#include "delta_rule.h"
#include "operands.h"
#include "selective_scan.h"

namespace tljax {
namespace {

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

// Here too.
ffi::Error selective_scan(Array x, Array dt, Array log_decay, Array b, Array c, Array, ffi::Result<Array> out,
                          ffi::Result<Array> state) {
  const int64_t length = size_from_end(x, 3), heads = size_from_end(x, 2), dim = size_from_end(x, 1);
  const int64_t groups = size_from_end(b, 2), size = size_from_end(b, 1);
  if (x.element_count() == 0 || length * heads * dim * groups * size == 0 || heads % groups) return misfit();
  const int64_t batch = x.element_count() / (length * heads * dim);
  const bool valid = holds(dt, batch, {length, heads}) && holds(log_decay, batch, {length, heads}) &&
                     holds(b, batch, {length, groups, size}) && holds(c, batch, {length, groups, size}) &&
                     holds(*out, batch, {length, heads, dim}) && holds(*state, batch, {heads, size, dim});
  if (!valid) return misfit();
  return in_turn([&] {
    SelectiveScan{batch, length, heads, groups, size, dim, x.typed_data(), dt.typed_data(), log_decay.typed_data(),
                  b.typed_data(), c.typed_data(), state->typed_data(), out->typed_data()}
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

}  // namespace
}  // namespace tljax

#pragma GCC visibility push(default)

using namespace tljax;

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_delta_rule, delta_rule,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Array>().Ret<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_selective_scan, selective_scan,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Array>().Ret<Array>().Ret<Array>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_causal_conv1d, causal_conv1d,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Ret<Array>());

#pragma GCC visibility pop
