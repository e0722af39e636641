// The quantizer's inner loop for the grid formats, with the layout of rounding.h.
//
// A grid has at most 81 distinct halves of points. Their costs go into two tables, and a point's is one addition.
#pragma once

#include "rounding.h"

namespace tljax::rounding {

constexpr int kSigns = 8, kScales = 16, kMostHalves = 81, kMostPoints = 4096;
// Points of like norms rank alike under every scale, so only the best of each such band is tried under all.
constexpr int kBands = 16;

// A grid, as pairs of halves.
struct Halves {
  const float* patterns;  // [halves, length / 2]
  int64_t halves;
  const float* pairs;  // [count, 2], each point's halves
  int64_t count;
  bool has_parity;  // An even number of each eight weights is negative.
};

struct Point {
  uint16_t first, second;  // in bytes from the start of a table
  float norm, index;
};

struct Winner {
  Floats cost = splat(kInfinity), tag{};

  INLINE void meet(Floats other, Floats other_tag) { tag = other < cost ? other_tag : tag, cost = lesser(other, cost); }
};

INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// kLength columns that are rounded together. A point's cost is `scale * norm - point . pulls`, which times the scale
// is its weighted squared error less that of zeros.
template <int kLength>
struct Run {
  static constexpr int kHalf = kLength / 2;
  using Tables = Floats[2][kMostHalves];

  const Halves* grid;
  Point* points;  // by rising norm
  float norms[2][kMostHalves];

  void prepare(const Halves& own, const float* weights, Point* room) {
    grid = &own, points = room;
    float most = 0;
    for (int side = 0; side < 2; ++side) {
      for (int64_t h = 0; h < grid->halves; ++h) {
        float norm = 0;
        for (int i = 0; i < kHalf; ++i) norm += weights[side * kHalf + i] * level(h, i) * level(h, i);
        norms[side][h] = norm, most = std::max(most, norm);
      }
    }
    constexpr int kBins = 512;  // of a counting sort
    int starts[kBins + 1] = {};
    const float step = (kBins - 1) / (2 * most);
    const auto each_point = [&](auto visit) {
      for (int64_t p = 0; p < grid->count; ++p) {
        const int first = grid->pairs[2 * p], second = grid->pairs[2 * p + 1];
        const float norm = norms[0][first] + norms[1][second], place = norm * step;
        visit(place >= 0 && place < kBins ? int(place) : 0,
              Point{uint16_t(first * sizeof(Floats)), uint16_t(second * sizeof(Floats)), norm, float(p)});
      }
    };
    each_point([&](int bin, Point) { ++starts[bin + 1]; });
    for (int bin = 0; bin < kBins; ++bin) starts[bin + 1] += starts[bin];
    each_point([&](int bin, Point point) { points[starts[bin]++] = point; });
  }

  INLINE float level(int64_t half, int i) const { return grid->patterns[half * kHalf + i]; }

  INLINE void fill(Tables& costs, const Floats* pulls, Floats scale) const {
    for (int side = 0; side < 2; ++side) {
      for (int64_t h = 0; h < grid->halves; ++h) {
        Floats cost = scale * norms[side][h];
        UNROLLED for (int i = 0; i < kHalf; ++i) cost -= pulls[side * kHalf + i] * level(h, i);
        costs[side][h] = cost;
      }
    }
  }

  static INLINE Floats sum(const Floats* firsts, const Floats* seconds, const Point& point) {
    return load<Floats>(reinterpret_cast<const char*>(firsts) + point.first) +
           load<Floats>(reinterpret_cast<const char*>(seconds) + point.second);
  }

  // Four searches go side by side, since each step waits for the one before.
  template <float Point::*kTag, class Cost>
  INLINE Winner best(const Point* first, int64_t count, Cost cost) const {
    Winner winners[4];
    for (const Point* point = first; point < first + count; point += 4) {
      UNROLLED for (int i = 0; i < 4; ++i) winners[i].meet(cost(point[i]), splat(point[i].*kTag));
    }
    UNROLLED for (int i = 1; i < 4; ++i) winners[0].meet(winners[i].cost, winners[i].tag);
    return winners[0];
  }

  // Adds the least cost under each odd multiple of `unit`. The bands are ranked under the scale `likely`.
  void add_costs(const Floats* pulls, Floats unit, Floats likely, Floats (&totals)[kScales]) const {
    Tables costs;
    Winner bands[kBands];
    fill(costs, pulls, likely);
    const int64_t size = grid->count / kBands;
    for (int band = 0; band < kBands; ++band) {
      bands[band] = best<&Point::norm>(points + band * size, size,
                                       [&](const Point& point) INLINE_LAMBDA { return sum(costs[0], costs[1], point); });
    }
    for (int c = 0; c < kScales; ++c) {
      const Floats change = float(2 * c + 1) * unit - likely;
      Floats least = splat(kInfinity);
      UNROLLED for (const Winner& band : bands) least = lesser(fma(change, band.tag, band.cost), least);
      totals[c] += least;
    }
  }

  // The best point as it is, and the best if the term that counts least changes its sign in the lanes of `is_odd`.
  void nearest(const Floats* pulls, Floats scale, Ints is_odd, Winner* even, Winner* odd) const {
    Tables costs, flipped;
    fill(costs, pulls, scale);
    if (even) {
      *even = best<&Point::index>(points, grid->count,
                                  [&](const Point& point) INLINE_LAMBDA { return sum(costs[0], costs[1], point); });
    }
    if (!odd) return;
    for (int side = 0; side < 2; ++side) {
      for (int64_t h = 0; h < grid->halves; ++h) {
        Floats least = splat(kInfinity);
        UNROLLED for (int i = 0; i < kHalf; ++i) least = lesser(pulls[side * kHalf + i] * level(h, i), least);
        flipped[side][h] = costs[side][h] + select(is_odd, least + least, Floats{});
      }
    }
    *odd = best<&Point::index>(points, grid->count, [&](const Point& point) INLINE_LAMBDA {
      return lesser(sum(flipped[0], costs[1], point), sum(costs[0], flipped[1], point));
    });
  }

  INLINE void levels_of(Floats index, Floats* levels) const {
    float found[kLength][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* pair = grid->pairs + 2 * int(index[lane]);
      UNROLLED for (int i = 0; i < kLength; ++i) found[i][lane] = level(int(pair[i / kHalf]), i % kHalf);
    }
    UNROLLED for (int i = 0; i < kLength; ++i) levels[i] = load_floats(found[i]);
  }
};

// In the lanes of `where`, negates the value whose key is least.
template <int kCount>
INLINE void negate_least(Floats* values, const Floats* keys, Ints where) {
  Winner least;
  UNROLLED for (int i = 0; i < kCount; ++i) least.meet(keys[i], splat(float(i)));
  UNROLLED for (int i = 0; i < kCount; ++i) values[i] = select(where & (least.tag == float(i)), -values[i], values[i]);
}

// A group of columns whose errors cost |factor . error|^2, for a lower triangular factor [size, size].
template <int kLength>
class GridGroup {
 public:
  GridGroup(const Halves& grid, const float* factor, int64_t size) : grid_(grid), factor_(factor), size_(size) {
    for (int64_t j = 0; j < size; ++j) {
      weights_[j] = 0;
      for (int64_t i = j; i < (j / kSigns + 1) * kSigns; ++i) weights_[j] += factor[i * size + j] * factor[i * size + j];
    }
    for (int64_t r = 0; r < size / kLength; ++r) runs_[r].prepare(grid, weights_ + r * kLength, room_ + r * grid.count);
  }

  // The odd multiple of `unit` that suits x as it is. An odd sign is put right where the pull is least.
  Floats best_scale(const Floats* x, Floats unit, Floats likely) const {
    Floats totals[kScales] = {}, pulls[kSigns];
    for (int64_t first = 0; first < size_; first += kSigns) {
      negate_least<kSigns>(pulls, pulls, pulls_of(x + first, first, pulls));
      for (int i = 0; i < kSigns; i += kLength) runs_[(first + i) / kLength].add_costs(pulls + i, unit, likely, totals);
    }
    Winner best;
    for (int c = 0; c < kScales; ++c) best.meet(totals[c] * float(2 * c + 1), float(2 * c + 1) * unit);
    return best.tag;
  }

  // The signed points, of which each eight make up for the errors before them.
  void round(const Floats* x, Floats scale, Floats* levels) const {
    Floats errors[kLargestGroup];
    for (int64_t first = 0; first < size_; first += kSigns) {
      Floats aims[kSigns];
      for (int64_t j = first; j < first + kSigns; ++j) {
        Floats sum{};
        for (int64_t i = 0; i < j; ++i) sum = fma(splat(factor_[j * size_ + i]), errors[i], sum);
        errors[j] = sum * (-1 / factor_[j * size_ + j]), aims[j - first] = x[j] - errors[j];
      }
      nearest(aims, first, scale, levels + first);
      for (int64_t j = first; j < first + kSigns; ++j) errors[j] = x[j] - scale * levels[j];
    }
  }

 private:
  // Also tells in which lanes a sign has to change.
  INLINE Ints pulls_of(const Floats* x, int64_t first, Floats (&pulls)[kSigns]) const {
    Ints is_odd{};
    UNROLLED for (int i = 0; i < kSigns; ++i) pulls[i] = 2 * weights_[first + i] * magnitude(x[i]), is_odd ^= x[i] < 0;
    return grid_.has_parity ? is_odd : Ints{};
  }

  void nearest(const Floats* x, int64_t first, Floats scale, Floats* levels) const {
    constexpr int kRuns = kSigns / kLength;
    const Run<kLength>* runs = runs_ + first / kLength;
    Floats pulls[kSigns], terms[kLength];
    const Ints is_odd = pulls_of(x, first, pulls);
    Winner even[kRuns], odd[kRuns];
    for (int r = 0; r < kRuns; ++r) {
      runs[r].nearest(pulls + r * kLength, scale, is_odd, kRuns > 1 || !grid_.has_parity ? even + r : nullptr,
                      grid_.has_parity ? odd + r : nullptr);
    }
    Ints flips[kRuns] = {grid_.has_parity ? ~Ints{} : Ints{}};
    if constexpr (kRuns > 1) {
      flips[1] = flips[0] & (even[0].cost + odd[1].cost < odd[0].cost + even[1].cost), flips[0] ^= flips[1];
    }
    for (int r = 0; r < kRuns; ++r) {
      Floats* own = levels + r * kLength;
      runs[r].levels_of(select(flips[r], odd[r].tag, even[r].tag), own);
      UNROLLED for (int i = 0; i < kLength; ++i) terms[i] = pulls[r * kLength + i] * own[i];
      negate_least<kLength>(own, terms, flips[r] & is_odd);
    }
    UNROLLED for (int i = 0; i < kSigns; ++i) levels[i] = x[i] < 0 ? -levels[i] : levels[i];
  }

  const Halves& grid_;
  const float* factor_;
  int64_t size_;
  float weights_[kLargestGroup];
  Run<kLength> runs_[kLargestGroup / kLength];
  Point room_[kMostPoints];
};

template <int kLength>
void best_points(const float* x, int64_t size, int64_t rows, const float* factor, const float* unit, const float* likely,
                 const Halves& grid, float* scales, float* found) {
  const GridGroup<kLength> group(grid, factor, size);
  for (Lanes lanes{0, rows}; lanes.first < rows; lanes.first += kLanes) {
    Floats own[kLargestGroup], levels[kLargestGroup];
    for (int64_t j = 0; j < size; ++j) own[j] = lanes.get(x, j);
    const Floats step = lanes.get(unit, 0);
    const Floats scale = group.best_scale(own, step, lesser(lanes.get(likely, 0), step * float(2 * kScales - 1)));
    group.round(own, scale, levels);
    lanes.put(scales, 0, scale);
    for (int64_t j = 0; j < size; ++j) lanes.put(found, j, levels[j]);
  }
}

}  // namespace tljax::rounding

#pragma GCC visibility push(default)

// Tells whether it takes arrays of these sizes.
extern "C" bool tljax_best_points(const float* x, int64_t size, int64_t rows, const float* factor, const float* unit,
                                  const float* likely, const float* patterns, int64_t halves, int64_t half_length,
                                  const float* pairs, int64_t count, int64_t has_parity, float* scales, float* found) {
  using namespace tljax::rounding;
  if ((half_length != 2 && half_length != 4) || size % kSigns || size > kLargestGroup || halves > kMostHalves) return false;
  if (count < 1 || count % (4 * kBands) || size / (2 * half_length) * count > kMostPoints) return false;
  const Halves grid{patterns, halves, pairs, count, has_parity != 0};
  (half_length == 2 ? best_points<4> : best_points<8>)(x, size, rows, factor, unit, likely, grid, scales, found);
  return true;
}

#pragma GCC visibility pop
