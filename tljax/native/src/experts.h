// Products with a stack of matrices, one of which is chosen for each row of the result. The rows are
// sorted by expert, so that a chosen matrix is read once and the others never.
#pragma once

#include <vector>

#include "qmatmul.h"

namespace tljax {

class Routing {
 public:
  // A choice outside the stack gives a row of zeros.
  Routing(const int32_t* experts, int64_t choices, int64_t stack_size) {
    for (int64_t i = 0; i < choices; ++i) (experts[i] >= 0 && experts[i] < stack_size ? order_ : unrouted_).push_back(i);
    std::stable_sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) { return experts[a] < experts[b]; });
    for (const int64_t& choice : order_) {
      if (groups_.empty() || groups_.back().expert != experts[choice] || groups_.back().count == kMostRows) {
        groups_.push_back({experts[choice], &choice, 0});
      }
      ++groups_.back().count;
    }
    // The largest go first, so that the threads finish together.
    std::stable_sort(groups_.begin(), groups_.end(), [](const Group& a, const Group& b) { return a.count > b.count; });
  }

  // Choice i multiplies row i / used of x.
  void forward(const Input& x, int64_t used, const std::vector<Product>& products, bool int8) const {
    int64_t columns = 0;
    for (const Product& p : products) clear_unrouted(p.out), columns += p.w.n;
    if (groups_.empty()) return;
    // With few groups, as in decoding, each is cut by its weights' rows so that every thread has several tasks.
    const int64_t threads = Pool::get().threads, parts = ceil_div(4 * threads, groups_.size());
    const int64_t tasks = groups_.size() * parts;
    const auto first_row = [&](const Product& p, int64_t part) {
      return std::min(p.w.n, ceil_div(p.w.n, kCut) * part / parts * kCut);
    };
    const auto share = [&](const Product& p, int64_t task) {
      const int64_t first = first_row(p, task % parts);
      return matrix(p.w, groups_[task / parts].expert, first, first_row(p, task % parts + 1) - first);
    };
    each_alone(tasks, order_.size() * columns * x.width, [&](int64_t task) {
      const Group& group = groups_[task / parts];
      const Input rows = gather(x, group, used, columns);
      static thread_local std::vector<Product> own;
      own.clear();
      float* room = const_cast<float*>(rows[rows.count]);
      // Threads that keep step take every `threads`-th task. A last task names itself, which fetches nothing.
      const int64_t following = task + threads < tasks ? task + threads : task;
      for (const Product& p : products) {
        Weights w = share(p, task);
        w.next = (&p == &products.back() ? share(products[0], following) : share((&p)[1], task)).tiles;
        own.push_back({p.type, w, {room, rows.count, w.n}});
        room += rows.count * w.n;
      }
      tljax::forward(rows, own, int8);
      for (size_t i = 0; i < own.size(); ++i) {
        scatter(own[i].out, group, products[i].out, first_row(products[i], task % parts));
      }
    });
  }

  void backward(const Input& g, const Weights& w, SpanDecoder decode, bool rounded, const Output& out) const {
    clear_unrouted(out);
    each_alone(groups_.size(), order_.size() * w.n * w.k, [&](int64_t task) {
      const Group& group = groups_[task];
      const Input rows = gather(g, group, 1, w.k);
      const Output result{const_cast<float*>(rows[rows.count]), rows.count, w.k};
      tljax::backward(rows, matrix(w, group.expert, 0, w.n), decode, rounded, result);
      scatter(result, group, out, 0);
    });
  }

 private:
  static constexpr int64_t kMostRows = 128, kCut = 2 * kTileRows;

  struct Group {
    int32_t expert;
    const int64_t* choices;
    int64_t count;
  };

  // Rows `first` to `first + n` of one matrix of the stack that starts with `w`.
  static Weights matrix(Weights w, int64_t expert, int64_t first, int64_t n) {
    w.tiles += (expert * ceil_div(w.n, kTileRows) + first / kTileRows) * w.words * kTileRows;
    w.n = n;
    return w;
  }

  // A group's rows, followed by room for `columns` results for each.
  static Input gather(const Input& x, const Group& group, int64_t used, int64_t columns) {
    float* rows = gather_scratch().get<float>(group.count * (x.width + columns));
    for (int64_t i = 0; i < group.count; ++i) std::copy_n(x[group.choices[i] / used], x.width, rows + i * x.width);
    return {rows, group.count, x.width};
  }

  static void scatter(const Output& results, const Group& group, const Output& out, int64_t column) {
    for (int64_t i = 0; i < group.count; ++i) std::copy_n(results[i], results.width, out[group.choices[i]] + column);
  }

  void clear_unrouted(const Output& out) const {
    for (int64_t choice : unrouted_) std::fill_n(out[choice], out.width, 0.f);
  }

  std::vector<int64_t> order_, unrouted_;
  std::vector<Group> groups_;
};

}  // namespace tljax
