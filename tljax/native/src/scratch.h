// Working memory, kept between calls because fresh pages cost more than a small product does.
#pragma once

#include <cstddef>
#include <vector>

#include "pool.h"

namespace tljax {

class Scratch {
 public:
  // Room for `count` items, aligned to a cache line. It replaces what an earlier call gave.
  template <class Item>
  Item* get(size_t count) {
    const size_t lines = (count * sizeof(Item) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_.size()) {
      lines_ = std::vector<Line>();
      lines_.resize(lines);
    }
    return reinterpret_cast<Item*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

// For the prepared activations that all threads read. It belongs to whoever holds the pool's turn.
inline Scratch& shared_scratch() {
  static Scratch* scratch = new Scratch;
  static thread_local Scratch own;
  return working_alone ? own : *scratch;
}

// For rows that are gathered before a product, and scattered after it.
inline Scratch& gather_scratch() {
  static thread_local Scratch scratch;
  return scratch;
}

inline Scratch& thread_scratch() {
  static thread_local Scratch scratch;
  return scratch;
}

}  // namespace tljax
