// The entry points of attention, against a cache and over whole sequences.
#pragma once

#include "attention.h"
#include "flash_attention.h"
#include "operands.h"

namespace tljax {
namespace {

// Without k and v the cache is only read. `rest` may hold the sinks.
ffi::Error run_attention(Array q, const Array* k, const Array* v, Array cos, Array sin, Indices starts, Indices counts,
                         ffi::AnyBuffer keys, ffi::AnyBuffer values, ffi::RemainingArgs rest, Array out,
                         bool interleaved, float scale, int64_t window, float softcap) {
  const AttentionShape s{int64_t(starts.element_count()), size_from_end(q, 3),   size_from_end(q, 2),
                         size_from_end(values, 3),        size_from_end(q, 1),   size_from_end(cos, 1),
                         size_from_end(values, 2),        window};
  const ffi::DataType type = keys.element_type();
  const bool tied = size_from_end(keys, 2) == 0;  // the values serve as the keys too
  const auto fits_new = [&](const Array* x) { return !x || holds(*x, s.batch, {s.length, s.kv_heads, s.dim}); };
  const bool valid = q.element_count() > 0 && s.kv_heads > 0 && s.heads % s.kv_heads == 0 && s.slots > 0 &&
                     s.slots % kPage == 0 && 2 * s.pairs <= s.dim && window >= 0 && scale > 0 && fits_new(k) &&
                     fits_new(v) && holds(q, s.batch, {s.length, s.heads, s.dim}) &&
                     holds(out, s.batch, {s.length, s.heads, s.dim}) && holds(counts, s.batch, {}) &&
                     holds(cos, s.batch, {s.length, s.pairs}) && holds(sin, s.batch, {s.length, s.pairs}) &&
                     (tied ? s.pairs == 0 : holds(keys, s.batch, {s.kv_heads, s.slots / kPage, s.dim, kPage})) &&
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
                             counts.typed_data(), tied ? nullptr : static_cast<Element*>(keys.untyped_data()),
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
// `rest` may hold the sequences' lengths.
bool measure(Array q, Array k, Array v, Array out, Array lse, ffi::RemainingArgs rest, flash::Problem& p) {
  if (std::min({q.dimensions().size(), k.dimensions().size(), v.dimensions().size()}) < 3) return false;
  p.batch = std::accumulate(q.dimensions().begin(), q.dimensions().end() - 3, int64_t{1}, std::multiplies<>());
  p.queries = size_from_end(q, 3), p.heads = size_from_end(q, 2), p.dim = size_from_end(q, 1);
  p.keys = size_from_end(v, 3), p.groups = size_from_end(v, 2), p.dim_v = size_from_end(v, 1);
  if (!rest.empty()) {
    auto given = rest.get<Indices>(0);
    if (rest.size() > 1 || !given.has_value() || !holds(given.value(), p.batch, {})) return false;
    p.lengths = given.value().typed_data();
  }
  return p.groups > 0 && p.heads > 0 && p.heads % p.groups == 0 && p.window >= 0 && p.softcap >= 0 &&
         holds(k, p.batch, {p.keys, p.groups, p.dim}) && holds(v, p.batch, {p.keys, p.groups, p.dim_v}) &&
         holds(out, p.batch, {p.queries, p.heads, p.dim_v}) && holds(lse, p.batch, {p.heads, p.queries});
}

ffi::Error attention(Array q, Array k, Array v, Array sinks, ffi::RemainingArgs rest, ffi::Result<Array> out,
                     ffi::Result<Array> lse, bool causal, float scale, int64_t window, float softcap) {
  flash::Problem p{};
  p.causal = causal, p.scale = scale, p.window = window, p.softcap = softcap;
  if (!measure(q, k, v, *out, *lse, rest, p) || !holds(sinks, p.batch, {p.heads})) return misfit();
  return in_turn([&] {
    flash::Forward{p, q.typed_data(), k.typed_data(), v.typed_data(), sinks.typed_data(), out->typed_data(),
                   lse->typed_data()}
        .run();
  });
}

ffi::Error attention_backward(Array q, Array k, Array v, Array out, Array lse, Array g, ffi::RemainingArgs rest,
                              ffi::Result<Array> dq, ffi::Result<Array> dk, ffi::Result<Array> dv, bool causal,
                              float scale, int64_t window, float softcap) {
  flash::Problem p{};
  p.causal = causal, p.scale = scale, p.window = window, p.softcap = softcap;
  const auto alike = [](const Array& a, const Array& b) { return a.dimensions() == b.dimensions(); };
  if (!measure(q, k, v, out, lse, rest, p)) return misfit();
  if (!alike(g, out) || !alike(*dq, q) || !alike(*dk, k) || !alike(*dv, v)) return misfit();
  return in_turn([&] {
    flash::Backward{p, q.typed_data(), k.typed_data(), v.typed_data(), out.typed_data(), lse.typed_data(), g.typed_data(),
                    dq->typed_data(), dk->typed_data(), dv->typed_data()}
        .run();
  });
}

auto attention_operands() {
  return ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Indices>().Arg<Indices>().Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>();
}

}  // namespace
}  // namespace tljax

#pragma GCC visibility push(default)

using namespace tljax;

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attend, attend,
                              attention_operands().Arg<Array>().Arg<Array>().RemainingArgs().Ret<Array>()
                                  .Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<bool>("interleaved")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attend_shared, attend_shared,
                              attention_operands().RemainingArgs().Ret<Array>().Attr<bool>("interleaved")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attention, attention,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().RemainingArgs()
                                  .Ret<Array>().Ret<Array>().Attr<bool>("causal").Attr<float>("scale")
                                  .Attr<int64_t>("window").Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(tljax_attention_backward, attention_backward,
                              ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Array>().RemainingArgs().Ret<Array>().Ret<Array>().Ret<Array>().Attr<bool>("causal")
                                  .Attr<float>("scale").Attr<int64_t>("window").Attr<float>("softcap"));

#pragma GCC visibility pop
