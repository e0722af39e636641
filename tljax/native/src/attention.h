// Rope and causal attention against a cache that is updated in place, reading only its filled part.
// Rope is here because XLA would fuse the tables' sines into every layer, and compute them for every head.
#pragma once

#include <cmath>

#include "exponentials.h"
#include "microkernel.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

// Keys lie transposed in pages of this many positions, and value rows are padded to a multiple of it.
constexpr int kPage = 32;

struct AttentionShape {
  int64_t batch, length, heads, kv_heads, dim;
  int64_t pairs;   // turned by rope; the rest of a head is left as it is
  int64_t slots;   // position p lies in slot p % slots
  int64_t window;  // how many positions a query sees, or 0 for all

  int64_t padded_dim() const { return ceil_div(dim, kPage) * kPage; }
};

// Four lanes at a time.
INLINE float sum_of_lanes(Floats x) {
  typedef float Quarter __attribute__((vector_size(16)));
  Quarter parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  UNROLLED for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Replaces each score x by tanh(x * scale).
inline void squash(float* scores, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, tanh_of(load_floats(scores + i) * scale));
}

// Turns scores[hidden:visible] into unnormalised weights and the rest into zeros. Gives their sum, with the sink's.
inline float exponentiate(float* scores, int64_t hidden, int64_t visible, int64_t padded, float scale, float sink) {
  std::fill(scores, scores + hidden, -INFINITY);
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats largest = splat(-INFINITY), sums{};
  for (int64_t i = 0; i < padded; i += kLanes) largest = raised(largest, load_floats(scores + i));
  float peak = -INFINITY, sum = 0;
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, largest[i]);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats weights = exp_of_negative((load_floats(scores + i) - peak) * scale);
    store(scores + i, weights);
    sums += weights;
  }
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  return sink == -INFINITY ? sum : sum + std::exp(sink - peak * scale);
}

template <class Element>
struct CachedAttention {
  AttentionShape shape;
  bool interleaved;                // whether rope pairs neighbours, or two halves
  float scale, softcap;            // a soft cap of 0 is none
  const float *q, *k, *v;          // [batch, length, heads or kv_heads, dim]; no k or v where the cache has them
  const float* sinks;              // [batch, heads], or null: logits that join the softmax's denominator
  const float *cos, *sin;          // [batch, length, pairs]
  const int32_t *starts, *counts;  // [batch]: the first new position, and how many tokens are not padding
  Element* keys;                   // [batch, kv_heads, slots / kPage, dim, kPage], or null if they are the values
  Element* values;                 // [batch, kv_heads, slots, padded_dim]
  float* out;                      // like q, with zeros for padding

  void run() const {
    const int64_t streams = shape.batch * shape.kv_heads, group = shape.heads / shape.kv_heads;
    const int64_t token = shape.heads * shape.dim, longest = *std::max_element(counts, counts + shape.batch);
    for (int64_t b = 0; b < shape.batch; ++b) {
      std::fill(out + (b * shape.length + counts[b]) * token, out + (b + 1) * shape.length * token, 0.f);
    }
    if (longest == 0) return;
    const int64_t rows = longest * group, step = std::clamp<int64_t>(streams * rows / Pool::get().threads, 1, kFloatRows);
    const int64_t parts = ceil_div(rows, step);
    if (k && parts > 1) {
      parallel_for(streams, 32 * streams * longest * shape.dim, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) append(i / shape.kv_heads, i % shape.kv_heads);
      });
    }
    const int64_t seen = std::min(*std::max_element(starts, starts + shape.batch) + longest, shape.slots);
    parallel_for(streams * parts, 8 * streams * rows * seen * shape.dim, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t stream = task / parts, b = stream / shape.kv_heads, first = task % parts * step;
        if (first >= counts[b] * group) continue;
        // In decoding one task reads a stream, so it writes the stream too, while the next one's page is fetched.
        if (k && parts == 1) {
          if (task + 1 < end) prefetch_last_page(task + 1);
          append(b, stream % shape.kv_heads);
        }
        with_constant<kFloatRows>(std::min(step, counts[b] * group - first),
                                  [&](auto r) { attend<r()>(b, stream % shape.kv_heads, first); });
      }
    });
  }

 private:
  int64_t first_slot(int64_t b, int64_t head) const { return (b * shape.kv_heads + head) * shape.slots; }
  int64_t wrapped(int64_t position) const { return position < shape.slots ? position : position % shape.slots; }

  static Element narrow(float value) {
    if constexpr (std::is_same_v<Element, Half>) return to_half(value);
    else if constexpr (std::is_same_v<Element, BFloat>) return to_bfloat(value);
    else return value;
  }

  // Calls put(i, value) with each value of a head, turned by the angles of the given token of the batch.
  template <class Put>
  INLINE void rotate(const float* head, int64_t token, Put put) const {
    const int64_t pairs = shape.pairs, step = interleaved ? 2 : 1, partner = interleaved ? 1 : pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      const float c = cos[token * pairs + i], s = sin[token * pairs + i];
      const float first = head[i * step], second = head[i * step + partner];
      put(i * step, first * c - second * s);
      put(i * step + partner, first * s + second * c);
    }
    for (int64_t i = 2 * pairs; i < shape.dim; ++i) put(i, head[i]);
  }

  // Not inlined, so that every caller rounds alike.
  __attribute__((noinline)) void rotate_query(const float* head, int64_t token, float* to) const {
    rotate(head, token, [&](int64_t i, float value) { to[i] = value; });
  }

  void prefetch_last_page(int64_t stream) const {
    const int64_t b = stream / shape.kv_heads;
    if (!counts[b] || !keys) return;
    const Element* page = keys + (stream * shape.slots + wrapped(starts[b]) / kPage * kPage) * shape.dim;
    for (int64_t i = 0; i < shape.dim * kPage; i += 64 / sizeof(Element)) __builtin_prefetch(page + i, 1);
  }

  void append(int64_t b, int64_t head) const {
    const int64_t dim = shape.dim, padded_dim = shape.padded_dim();
    for (int64_t s = 0; s < counts[b]; ++s) {
      const int64_t from = ((b * shape.length + s) * shape.kv_heads + head) * dim;
      const int64_t slot = first_slot(b, head) + wrapped(starts[b] + s);
      std::transform(v + from, v + from + dim, values + slot * padded_dim, narrow);
      if (!keys) continue;
      Element* key = keys + slot / kPage * dim * kPage + slot % kPage;
      rotate(k + from, b * shape.length + s, [&](int64_t i, float turned) { key[i * kPage] = narrow(turned); });
    }
  }

  // The scores of R queries with the values of two neighbouring slots, where those serve as the keys.
  template <int R>
  INLINE void score_values(const float* queries, const Element* first, float* scores, int64_t stride) const {
    const int64_t padded_dim = shape.padded_dim();
    Floats dots[R][2] = {};
    for (int64_t i = 0; i < padded_dim; i += kLanes) {
      __builtin_prefetch((const void*)(uintptr_t(first) + 2 * (2 * padded_dim + i) * sizeof(Element)));
      const Floats pair[2] = {load_floats(first + i), load_floats(first + padded_dim + i)};
      UNROLLED for (int r = 0; r < R; ++r) {
        const Floats query = load_floats(queries + r * padded_dim + i);
        dots[r][0] = fma(query, pair[0], dots[r][0]), dots[r][1] = fma(query, pair[1], dots[r][1]);
      }
    }
    UNROLLED for (int i = 0; i < 2 * R; ++i) scores[i / 2 * stride + i % 2] = sum_of_lanes(dots[i / 2][i % 2]);
  }

  // R of the queries that share a key head. They are counted by token, then by head within the group.
  template <int R>
  __attribute__((noinline)) void attend(int64_t b, int64_t head, int64_t first) const {
    const int64_t dim = shape.dim, padded_dim = shape.padded_dim(), group = shape.heads / shape.kv_heads;
    const auto visible = [&](int r) { return starts[b] + (first + r) / group + 1; };
    const auto hidden = [&](int r) { return shape.window ? std::max<int64_t>(visible(r) - shape.window, 0) : 0; };
    const auto offset = [&](int r) {
      return ((b * shape.length + (first + r) / group) * shape.heads + head * group + (first + r) % group) * dim;
    };
    // Scores are counted from the start of the first page in sight.
    const int64_t origin = hidden(0) / kPage * kPage, seen = visible(R - 1) - origin;
    const int64_t padded = ceil_div(seen, kPage) * kPage, stride = padded + 16;
    float* mixed = thread_scratch().get<float>(R * (2 * padded_dim + stride));
    float *queries = mixed + R * padded_dim, *scores = queries + R * padded_dim;
    for (int r = 0; r < R; ++r) {
      rotate_query(q + offset(r), b * shape.length + (first + r) / group, queries + r * padded_dim);
      std::fill(queries + r * padded_dim + dim, queries + (r + 1) * padded_dim, 0.f);
    }

    constexpr int kStep = kStrip * sizeof(Element), kAhead = 4096 / sizeof(Element);
    if (keys) {
      const Element* own_keys = keys + first_slot(b, head) * dim;
      for (int64_t t = 0; t < seen; t += kStrip) {
        Strip dots[R] = {};
        const int64_t slot = wrapped(origin + t);
        const Element* page = own_keys + slot / kPage * dim * kPage + slot % kPage;
        multiply_add<R>(queries, padded_dim, page, kPage, dim, {own_keys + slot * dim + kAhead, kStep}, dots);
        for (int r = 0; r < R; ++r) std::memcpy(scores + r * stride + t, &dots[r], sizeof(Strip));
      }
    } else {
      for (int64_t t = 0; t < seen; t += 2) {
        score_values<R>(queries, values + (first_slot(b, head) + wrapped(origin + t)) * padded_dim, scores + t, stride);
      }
    }

    float totals[R];
    for (int r = 0; r < R; ++r) {
      float* own = scores + r * stride;
      if (softcap > 0) squash(own, seen, scale / softcap);
      const float sink = sinks ? sinks[b * shape.heads + head * group + (first + r) % group] : -INFINITY;
      totals[r] = exponentiate(own, hidden(r) - origin, visible(r) - origin, padded, softcap > 0 ? softcap : scale, sink);
    }

    Strip* sums = reinterpret_cast<Strip*>(mixed);
    std::fill_n(mixed, R * padded_dim, 0.f);
    for (int64_t t = 0; t < seen; t += kPage) {
      const Element* page = values + (first_slot(b, head) + wrapped(origin + t)) * padded_dim;
      for (int64_t i = 0; i < dim; i += kStrip) {
        multiply_add<R>(scores + t, stride, page + i, padded_dim, std::min<int64_t>(kPage, seen - t),
                        {page + kPage * (padded_dim + i), kStep}, sums + i / kStrip * R);
      }
    }
    for (int r = 0; r < R; ++r) {
      const Output row{out + offset(r), 1, dim};
      for (int64_t i = 0; i < dim; i += kStrip) {
        const Strip& sum = sums[i / kStrip * R + r];
        store_strip(row, 0, i, {sum.half[0] / totals[r], sum.half[1] / totals[r]});
      }
    }
  }
};

}  // namespace tljax
