// Flash attention over whole sequences, in both passes.
//
// The queries that share a key head are its rows, counted by token and then by head. A block of rows meets a block
// of keys at a time. Their scores lie transposed, with a row in each lane, so the softmax needs no sum across lanes.
// Every sum runs over the same blocks in the same order however the work is shared, so results are reproducible.
#pragma once

#include <cfloat>
#include <cmath>

#include "exponentials.h"
#include "microkernel.h"
#include "pool.h"
#include "scratch.h"

namespace tljax {
namespace flash {

constexpr int kBlock = 64;
// Rows in scratch memory are a cache line longer than they need be, so that a column spreads over the cache's sets.
constexpr int kSkew = 16, kPitch = kBlock + kSkew;
// The most blocks that share one copy of the other operands.
constexpr int64_t kMostBlocks = 8;

inline int64_t pitch_for(int64_t dim) { return ceil_div(dim, kStrip) * kStrip + kSkew; }

struct Range {
  int64_t begin, end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Range part(int64_t index, int64_t size) const { return within({begin + index * size, begin + (index + 1) * size}); }
};

enum Mode { kSet, kAdd, kAddTransposed };

// c = a @ b, c += a @ b or c += aᵀ @ b, where c is [rows, columns]. Columns are rounded up to whole strips.
template <Mode kMode>
__attribute__((noinline)) void multiply(const Output& a, const Output& b, int depth, const Output& c, int64_t rows,
                                        int64_t columns) {
  // Only scores are ever added from, and their constant pitch spares registers.
  const int64_t a_stride = kMode == kSet ? a.width : kMode == kAdd ? kPitch : 1;
  for (int64_t column = 0; column < columns; column += kStrip) {
    for (int64_t row = 0; row < rows; row += kFloatRows) {
      with_constant<kFloatRows>(rows - row, [&](auto count) INLINE_LAMBDA {
        constexpr int R = count();
        Strip sums[R] = {};
        multiply_add<R, kMode == kAddTransposed ? kPitch : 1>(a.data + row * a_stride, a_stride, b.data + column,
                                                              b.width, depth, nullptr, sums);
        UNROLLED for (int r = 0; r < R; ++r) {
          float* to = c[row + r] + column;
          UNROLLED for (int h = 0; h < 2; ++h, to += kLanes) {
            store(to, kMode == kSet ? sums[r].half[h] : sums[r].half[h] + load_floats(to));
          }
        }
      });
    }
  }
}

// Hands out a task's scratch memory, a matrix at a time.
class Arena {
 public:
  explicit Arena(int64_t floats) : next_(thread_scratch().get<float>(floats)) {}

  Output take(int64_t rows, int64_t pitch) { return {std::exchange(next_, next_ + rows * pitch), rows, pitch}; }

 private:
  float* next_;
};

// Copies a row into scratch memory, with zeros to the end of its last strip.
INLINE void copy_padded(const float* from, int64_t dim, float* to) {
  int64_t i = 0;
  for (; i + kStrip <= dim; i += kStrip) UNROLLED for (int h : {0, kLanes}) store(to + i + h, load_floats(from + i + h));
  if (i < dim) std::fill(std::copy(from + i, from + dim, to + i), to + i + kStrip, 0.f);
}

// to[:dim, :rows] = scale * from[:rows, :dim]ᵀ, with zeros to the end of the last strip.
inline void transpose_block(const Output& from, int64_t rows, int64_t dim, float scale, const Output& to) {
  for (int64_t row = 0; row < ceil_div(rows, kStrip) * kStrip; row += kLanes) {
    for (int64_t i = 0; i < dim; i += kLanes) {
      Floats square[kLanes];
      UNROLLED for (int r = 0; r < kLanes; ++r) square[r] = row + r < rows ? load_floats(from[row + r] + i) : Floats{};
      transpose(square);
      UNROLLED for (int r = 0; r < kLanes; ++r) store(to[i + r] + row, square[r] * scale);
    }
  }
}

// What both passes know. A stream is one key head of one sequence.
struct Problem {
  int64_t batch, queries, keys, heads, groups, dim, dim_v;
  bool causal;
  int64_t window;        // or 0 for none
  float scale, softcap;  // a soft cap of 0 is none
  const int32_t* lengths;  // [batch], past which queries and keys are padding, or null

  int64_t group() const { return heads / groups; }
  int64_t streams() const { return batch * groups; }
  int64_t work() const { return batch * heads * queries * keys * (dim + dim_v); }
  // What a product of q and k is multiplied by before any tanh.
  float inner_scale() const { return softcap > 0 ? scale / softcap : scale; }

  // A row's place in [batch, queries, heads], in [batch, heads] and in [batch, heads, queries].
  int64_t query_index(int64_t stream, int64_t row) const {
    return (stream / groups * queries + row / group()) * heads + stream % groups * group() + row % group();
  }
  int64_t head_index(int64_t stream, int64_t row) const { return stream * group() + row % group(); }
  int64_t lse_index(int64_t stream, int64_t row) const { return head_index(stream, row) * queries + row / group(); }
  // A key's place in [batch, keys, groups].
  int64_t key_index(int64_t stream, int64_t key) const { return (stream / groups * keys + key) * groups + stream % groups; }

  // How many tokens a query sees behind and ahead of its own.
  int64_t behind() const { return window && window < queries ? window - 1 : queries; }
  int64_t ahead() const { return causal ? 0 : window && window < keys ? window - 1 : keys; }

  // The tokens of a stream that are not padding, and their rows.
  Range real_tokens(int64_t stream) const {
    return {0, lengths ? std::max(lengths[stream / groups], 0) : std::max(queries, keys)};
  }
  Range real_rows(int64_t stream) const { return {0, real_tokens(stream).end * group()}; }

  // The keys that any of these rows sees.
  Range sight(Range rows) const {
    return Range{rows.begin / group() - behind(), (rows.end - 1) / group() + ahead() + 1}.within({0, keys});
  }

  void copy_keys(const float* from, int64_t width, int64_t stream, Range some, const Output& to) const {
    from += key_index(stream, some.begin) * width;
    for (int64_t j = 0; j < some.size(); ++j) copy_padded(from + j * groups * width, width, to[j]);
  }

  void copy_rows(const float* from, int64_t width, int64_t stream, Range rows, const Output& to) const {
    for (int64_t r = 0; r < rows.size(); ++r) copy_padded(from + query_index(stream, rows.begin + r) * width, width, to[r]);
  }

  // Fills scores[key, row], with -inf where hidden. With a soft cap, any `slopes` get the derivatives of its tanh.
  void score(const Output& k, Range seen, const Output& q_transposed, Range rows, const Output& scores,
             const Output* slopes) const {
    multiply<kSet>(k, q_transposed, dim, scores, seen.size(), rows.size());
    for (int64_t j = 0; softcap > 0 && j < seen.size(); ++j) {
      for (int64_t r = 0; r < rows.size(); r += kLanes) {
        const Floats squashed = tanh_of(load_floats(scores[j] + r));
        store(scores[j] + r, squashed * softcap);
        if (slopes) store((*slopes)[j] + r, 1.f - squashed * squashed);
      }
    }
    const int64_t each = group(), first = rows.begin / each, last = (rows.end - 1) / each;
    if (seen.begin >= last - behind() && seen.end <= first + ahead() + 1) return;
    for (int64_t j = 0; j < seen.size(); ++j) {
      const int64_t key = seen.begin + j;
      const auto column = [&](int64_t token) { return std::clamp<int64_t>(token * each - rows.begin, 0, kBlock); };
      std::fill(scores[j], scores[j] + column(key - ahead()), -INFINITY);
      std::fill(scores[j] + column(key + behind() + 1), scores[j] + kBlock, -INFINITY);
    }
  }
};

struct Forward : Problem {
  const float *q, *k, *v;  // [batch, queries, heads, dim], and [batch, keys, groups, dim or dim_v]
  const float* sinks;      // [batch, heads]
  float *out, *lse;        // [batch, queries, heads, dim_v] and [batch, heads, queries]

  void run() const {
    const Range rows{0, queries * group()};
    const int64_t blocks = streams() * ceil_div(rows.end, kBlock);
    const int64_t step = kBlock * std::clamp<int64_t>(blocks / (8 * Pool::get().threads), 1, kMostBlocks);
    const int64_t parts = ceil_div(rows.end, step);
    // Late queries see the most keys, so they go first.
    each_alone(streams() * parts, work(),
               [&](int64_t task) { attend(task % streams(), rows.part(parts - 1 - task / streams(), step)); });
  }

 private:
  // The online softmax of a block of rows. Totals and sums are in units of e^peak.
  struct Running {
    Range rows;
    Output q_transposed, sums;
    float peaks[kBlock], totals[kBlock];
  };

  void attend(int64_t stream, Range all_rows) const {
    const Range rows = all_rows.within(real_rows(stream));
    for (int64_t row = all_rows.begin + rows.size(); row < all_rows.end; ++row) {
      std::fill_n(out + query_index(stream, row) * dim_v, dim_v, 0.f);
      lse[lse_index(stream, row)] = sinks[head_index(stream, row)];
    }
    if (!rows.size()) return;
    const int64_t count = ceil_div(rows.size(), kBlock), pitch = pitch_for(dim), pitch_v = pitch_for(dim_v);
    Arena arena(kBlock * (pitch + pitch_v + kPitch) + count * (pitch * kPitch + kBlock * pitch_v));
    const Output some_k = arena.take(kBlock, pitch), some_v = arena.take(kBlock, pitch_v);
    const Output scores = arena.take(kBlock, kPitch);
    Running blocks[kMostBlocks];
    for (int64_t i = 0; i < count; ++i) {
      blocks[i] = {rows.part(i, kBlock), arena.take(pitch, kPitch), arena.take(kBlock, pitch_v), {}, {}};
      start(stream, blocks[i], some_k);
    }
    const Range all = sight(rows).within(real_tokens(stream));
    for (int64_t first = all.begin / kBlock * kBlock; first < all.end; first += kBlock) {
      const Range some = all.within({first, first + kBlock});
      copy_keys(k, dim, stream, some, some_k);
      copy_keys(v, dim_v, stream, some, some_v);
      for (Running* block = blocks; block < blocks + count; ++block) {
        const Range seen = some.within(sight(block->rows));
        if (!seen.size()) continue;
        const int64_t skipped = seen.begin - some.begin;
        score(some_k.slice(skipped, kBlock), seen, block->q_transposed, block->rows, scores, nullptr);
        exponentiate(scores, seen.size(), *block);
        multiply<kAddTransposed>(scores, some_v.slice(skipped, kBlock), seen.size(), block->sums, block->rows.size(), dim_v);
      }
    }
    for (int64_t i = 0; i < count; ++i) finish(stream, blocks[i]);
  }

  void start(int64_t stream, Running& block, const Output& spare) const {
    copy_rows(q, dim, stream, block.rows, spare);
    transpose_block(spare, block.rows.size(), dim, inner_scale(), block.q_transposed);
    std::fill(block.sums[0], block.sums[kBlock], 0.f);
    for (int64_t r = 0; r < block.rows.size(); ++r) {
      const float sink = sinks[head_index(stream, block.rows.begin + r)];
      // A finite peak keeps hidden scores from giving inf - inf.
      block.peaks[r] = std::max(sink, -FLT_MAX);
      block.totals[r] = sink == -INFINITY ? 0 : 1 + (sink - sink);
    }
  }

  // Turns scores into weights, and restates what was summed so far in units of any higher peak.
  __attribute__((noinline)) void exponentiate(const Output& scores, int64_t count, Running& block) const {
    for (int64_t r = 0; r < block.rows.size(); r += kLanes) {
      float* column = scores.data + r;
      const Floats before = load_floats(block.peaks + r);
      Floats peak = before, other = before, total{};
      for (int64_t j = 0; j < count; j += 2) {
        peak = raised(peak, load_floats(column + j * kPitch));
        other = raised(other, load_floats(column + std::min(j + 1, count - 1) * kPitch));
      }
      peak = raised(peak, other);
      for (int64_t j = 0; j < count; ++j) {
        const Floats weights = exp_of_negative(load_floats(column + j * kPitch) - peak);
        store(column + j * kPitch, weights);
        total += weights;
      }
      const Floats decay = exp_of_negative(before - peak);
      store(block.peaks + r, peak);
      store(block.totals + r, fma(load_floats(block.totals + r), decay, total));
      for (int lane = 0; lane < kLanes; ++lane) {
        if (decay[lane] == 1) continue;
        float* sums = block.sums[r + lane];
        for (int64_t i = 0; i < dim_v; i += kLanes) store(sums + i, load_floats(sums + i) * decay[lane]);
      }
    }
  }

  void finish(int64_t stream, const Running& block) const {
    for (int64_t r = 0; r < block.rows.size(); ++r) {
      const float total = block.totals[r], *sums = block.sums[r];
      std::transform(sums, sums + dim_v, out + query_index(stream, block.rows.begin + r) * dim_v,
                     [&](float sum) { return total == 0 ? 0 : sum / total; });
      lse[lse_index(stream, block.rows.begin + r)] = block.peaks[r] + std::log(total);
    }
  }
};

// Queries and keys are cut into runs of equal length, and a task is one run of each. The tasks on one diagonal share
// no query and no key, so they add to the gradients at once. Diagonals take turns from the top right down, and a task
// walks its keys backwards, so each query meets the keys in falling order and each key the queries in rising order.
struct Backward : Problem {
  const float *q, *k, *v, *out, *lse, *g;
  float *dq, *dk, *dv;

  void run() const {
    clear(dq, batch * queries * heads * dim);
    clear(dk, batch * keys * groups * dim);
    clear(dv, batch * keys * groups * dim_v);
    const int64_t blocks = streams() * ceil_div(std::min(queries, keys), kBlock);
    const int64_t side = kBlock * std::clamp<int64_t>(blocks / (8 * Pool::get().threads), 1, kMostBlocks);
    const int64_t down = ceil_div(queries, side), across = ceil_div(keys, side);
    for (int64_t lag = -ceil_div(ahead(), side); lag <= ceil_div(behind(), side); ++lag) {
      const Range runs = Range{lag, lag + across}.within({0, down});
      if (!runs.size()) continue;
      each_alone(streams() * runs.size(), work(), [&](int64_t task) {
        const int64_t run = runs.begin + task / streams(), stream = task % streams();
        const Range rows = Range{0, queries * group()}.part(run, side * group()).within(real_rows(stream));
        const Range some = Range{0, keys}.part(run - lag, side).within(real_tokens(stream));
        if (rows.size()) differentiate(stream, rows, some.within(sight(rows)));
      });
    }
  }

 private:
  static void clear(float* data, int64_t count) {
    parallel_for(count, count, [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, 0.f); });
  }

  // For each row of a block: its log-sum-exp, and the mean of g @ vᵀ under its weights, which is g · out.
  struct Statistics {
    float lse[kBlock], means[kBlock];
  };

  void differentiate(int64_t stream, Range all_rows, Range all) const {
    if (!all.size()) return;
    const int64_t pitch = pitch_for(dim), pitch_v = pitch_for(dim_v);
    Arena arena((2 * all.size() + 2 * kBlock + kPitch) * (pitch + pitch_v) + 3 * kBlock * kPitch);
    const Output all_k = arena.take(all.size(), pitch), all_v = arena.take(all.size(), pitch_v);
    const Output all_dk = arena.take(all.size(), pitch), all_dv = arena.take(all.size(), pitch_v);
    const Output some_q = arena.take(kBlock, pitch), some_g = arena.take(kBlock, pitch_v);
    const Output some_dq = arena.take(kBlock, pitch), some_out = arena.take(kBlock, pitch_v);
    const Output q_transposed = arena.take(pitch, kPitch), g_transposed = arena.take(pitch_v, kPitch);
    const Output weights = arena.take(kBlock, kPitch), by_score = arena.take(kBlock, kPitch);
    const Output slopes = arena.take(kBlock, kPitch);
    copy_keys(k, dim, stream, all, all_k), copy_keys(dk, dim, stream, all, all_dk);
    copy_keys(v, dim_v, stream, all, all_v), copy_keys(dv, dim_v, stream, all, all_dv);

    for (int64_t i = 0; i * kBlock < all_rows.size(); ++i) {
      const Range rows = all_rows.part(i, kBlock), in_sight = all.within(sight(rows));
      if (!in_sight.size()) continue;
      Statistics statistics{};
      copy_rows(g, dim_v, stream, rows, some_g), copy_rows(out, dim_v, stream, rows, some_out);
      if (!summarize(stream, rows, some_g, some_out, statistics)) continue;
      copy_rows(q, dim, stream, rows, some_q), copy_rows(dq, dim, stream, rows, some_dq);
      transpose_block(some_q, rows.size(), dim, inner_scale(), q_transposed);
      transpose_block(some_g, rows.size(), dim_v, 1, g_transposed);
      for (int64_t block = (in_sight.end - 1) / kBlock; block >= in_sight.begin / kBlock; --block) {
        const Range seen = in_sight.within({block * kBlock, (block + 1) * kBlock});
        const auto of_seen = [&](const Output& matrix) { return matrix.slice(seen.begin - all.begin, kBlock); };
        score(of_seen(all_k), seen, q_transposed, rows, weights, &slopes);
        multiply<kSet>(of_seen(all_v), g_transposed, dim_v, by_score, seen.size(), rows.size());
        through_softmax(statistics, seen.size(), rows.size(), weights.data, by_score.data, slopes.data);
        multiply<kAdd>(weights, some_g, rows.size(), of_seen(all_dv), seen.size(), dim_v);
        multiply<kAdd>(by_score, some_q, rows.size(), of_seen(all_dk), seen.size(), dim);
        multiply<kAddTransposed>(by_score, of_seen(all_k), seen.size(), some_dq, rows.size(), dim);
      }
      for (int64_t r = 0; r < rows.size(); ++r) std::copy_n(some_dq[r], dim, dq + query_index(stream, rows.begin + r) * dim);
    }
    for (int64_t j = 0; j < all.size(); ++j) {
      std::copy_n(all_dk[j], dim, dk + key_index(stream, all.begin + j) * dim);
      std::copy_n(all_dv[j], dim_v, dv + key_index(stream, all.begin + j) * dim_v);
    }
  }

  // False if these rows add nothing to any gradient, as padding does.
  bool summarize(int64_t stream, Range rows, const Output& some_g, const Output& some_out, Statistics& statistics) const {
    Ints matters{};
    for (int64_t r = 0; r < rows.size(); ++r) {
      Floats dots{};
      for (int64_t i = 0; i < dim_v; i += kLanes) {
        const Floats some = load_floats(some_g[r] + i);
        dots = fma(some, load_floats(some_out[r] + i), dots);
        matters |= (some != 0.f) | (dots != 0.f);
      }
      for (int lane = 0; lane < kLanes; ++lane) statistics.means[r] += dots[lane];
      statistics.lse[r] = std::max(lse[lse_index(stream, rows.begin + r)], -FLT_MAX);
    }
    return largest_lane(-matters);
  }

  // Turns scores into weights, and the weights' gradients into those of the products of q and k.
  __attribute__((noinline)) void through_softmax(const Statistics& statistics, int64_t count, int64_t rows, float* weights,
                                                 float* by_score, const float* slopes) const {
    const bool capped = softcap > 0;
    const Floats factor = splat(scale);
    for (int64_t r = 0; r < rows; r += kLanes) {
      const Floats top = load_floats(statistics.lse + r), mean = load_floats(statistics.means + r);
      for (int64_t at = r; at < count * kPitch; at += kPitch) {
        const Floats weight = exp_of_negative(load_floats(weights + at) - top);
        const Floats slope = capped ? load_floats(slopes + at) * factor : factor;
        store(weights + at, weight);
        store(by_score + at, weight * ((load_floats(by_score + at) - mean) * slope));
      }
    }
  }
};

}  // namespace flash
}  // namespace tljax
