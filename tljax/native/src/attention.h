// Rope and causal attention against a cache that is updated in place, reading only its filled part.
// Rope is here because XLA would fuse the tables' sines into every layer, and compute them for every head.
#pragma once

#include <cmath>

#include "microkernel.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {

// Keys lie transposed in pages of this many positions, and value rows are padded to a multiple of it.
constexpr int kPage = 32;

struct AttentionShape {
  int64_t batch, length, heads, kv_heads, dim, capacity;

  int64_t padded_dim() const { return ceil_div(dim, kPage) * kPage; }
};

// e^x for x <= 0, to about one part in ten million.
INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f)), power = shifted - 0x1.8p23f;
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return select(x < -87.f, Floats{}, series * Floats((Words(shifted) + 127) << 23));
}

// Turns scores[:visible] into unnormalised weights and scores[visible:padded] into zeros. Gives their sum.
inline float exponentiate(float* scores, int64_t visible, int64_t padded, float scale) {
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats largest = splat(-INFINITY), sums{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats some = load_floats(scores + i);
    largest = select(some > largest, some, largest);
  }
  float peak = -INFINITY, sum = 0;
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, largest[i]);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Floats weights = exp_of_negative((load_floats(scores + i) - peak) * scale);
    store(scores + i, weights);
    sums += weights;
  }
  for (int i = 0; i < kLanes; ++i) sum += sums[i];
  return sum;
}

template <class Element>
struct CachedAttention {
  AttentionShape shape;
  bool interleaved;               // whether rope pairs neighbours, or the two halves of a head
  const float *q, *k, *v;         // [batch, length, heads or kv_heads, dim]
  const float *cos, *sin;         // [batch, length, dim / 2]
  const int32_t *slots, *starts;  // [batch]: each sequence's place in the cache, and its first new position
  Element* keys;                  // [slots, kv_heads, capacity / kPage, dim, kPage]
  Element* values;                // [slots, kv_heads, capacity, padded_dim]
  float* out;                     // like q

  void run() const {
    const int64_t streams = shape.batch * shape.kv_heads, rows = shape.length * (shape.heads / shape.kv_heads);
    parallel_for(streams, 32 * streams * shape.length * shape.dim, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) append(i / shape.kv_heads, i % shape.kv_heads);
    });
    const int64_t step = std::clamp<int64_t>(streams * rows / Pool::get().threads, 1, kFloatRows);
    const int64_t parts = ceil_div(rows, step), seen = *std::max_element(starts, starts + shape.batch) + shape.length;
    parallel_for(streams * parts, 8 * streams * rows * seen * shape.dim, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t stream = task / parts, first = task % parts * step;
        with_constant<kFloatRows>(std::min(step, rows - first), [&](auto r) {
          attend<r()>(stream / shape.kv_heads, stream % shape.kv_heads, first);
        });
      }
    });
  }

 private:
  int64_t first_position(int64_t b, int64_t head) const { return (slots[b] * shape.kv_heads + head) * shape.capacity; }

  static Element narrow(float value) {
    if constexpr (std::is_same_v<Element, Half>) return to_half(value);
    else return value;
  }

  // Calls put(i, value) with each value of a head, turned by the angles of the given token of the batch.
  template <class Put>
  INLINE void rotate(const float* head, int64_t token, Put put) const {
    const int64_t half = shape.dim / 2, step = interleaved ? 2 : 1, partner = interleaved ? 1 : half;
    for (int64_t i = 0; i < half; ++i) {
      const float c = cos[token * half + i], s = sin[token * half + i];
      const float first = head[i * step], second = head[i * step + partner];
      put(i * step, first * c - second * s);
      put(i * step + partner, first * s + second * c);
    }
  }

  // Not inlined, so that every caller rounds alike.
  __attribute__((noinline)) void rotate_query(const float* head, int64_t token, float* to) const {
    rotate(head, token, [&](int64_t i, float value) { to[i] = value; });
  }

  void append(int64_t b, int64_t head) const {
    const int64_t dim = shape.dim, padded_dim = shape.padded_dim();
    for (int64_t s = 0; s < shape.length; ++s) {
      const int64_t from = ((b * shape.length + s) * shape.kv_heads + head) * dim;
      const int64_t position = first_position(b, head) + starts[b] + s;
      Element* key = keys + position / kPage * dim * kPage + position % kPage;
      Element* value = values + position * padded_dim;
      rotate(k + from, b * shape.length + s, [&](int64_t i, float turned) { key[i * kPage] = narrow(turned); });
      std::transform(v + from, v + from + dim, value, narrow);
    }
  }

  // R of the queries that share a key head. They are counted by token, then by head within the group.
  template <int R>
  __attribute__((noinline)) void attend(int64_t b, int64_t head, int64_t first) const {
    const int64_t dim = shape.dim, padded_dim = shape.padded_dim(), group = shape.heads / shape.kv_heads;
    const auto visible = [&](int r) { return starts[b] + (first + r) / group + 1; };
    const auto offset = [&](int r) {
      return ((b * shape.length + (first + r) / group) * shape.heads + head * group + (first + r) % group) * dim;
    };
    const int64_t seen = visible(R - 1), padded = ceil_div(seen, kPage) * kPage, stride = padded + 16;
    float* mixed = thread_scratch().get<float>(R * (2 * padded_dim + stride));
    float *queries = mixed + R * padded_dim, *scores = queries + R * padded_dim;
    for (int r = 0; r < R; ++r) rotate_query(q + offset(r), b * shape.length + (first + r) / group, queries + r * dim);

    constexpr int kStep = kStrip * sizeof(Element), kAhead = 4096 / sizeof(Element);
    const Element* own_keys = keys + first_position(b, head) * dim;
    for (int64_t t = 0; t < seen; t += kStrip) {
      Strip dots[R] = {};
      const Element* page = own_keys + t / kPage * dim * kPage + t % kPage;
      multiply_add<R>(queries, dim, page, kPage, dim, {own_keys + t * dim + kAhead, kStep}, dots);
      for (int r = 0; r < R; ++r) std::memcpy(scores + r * stride + t, &dots[r], sizeof(Strip));
    }

    float totals[R];
    for (int r = 0; r < R; ++r) totals[r] = exponentiate(scores + r * stride, visible(r), padded, 1 / std::sqrt(dim));

    Strip* sums = reinterpret_cast<Strip*>(mixed);
    std::fill_n(mixed, R * padded_dim, 0.f);
    for (int64_t t = 0; t < seen; t += kPage) {
      const Element* page = values + (first_position(b, head) + t) * padded_dim;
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
