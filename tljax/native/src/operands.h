// What all entry points share: the types of their operands, and checks of those.
#pragma once

#include <functional>
#include <new>
#include <numeric>

#include "pool.h"
#include "xla/ffi/api/ffi.h"

namespace tljax {
namespace {

namespace ffi = xla::ffi;
using Matrix = ffi::BufferR2<ffi::F32>;
using Tiles = ffi::BufferR3<ffi::U32>;
using Stack = ffi::BufferR4<ffi::U32>;
using Array = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;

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

ffi::Error misfit() { return ffi::Error::InvalidArgument("tljax: the operands' shapes or types do not fit"); }

template <class Buffer>
int64_t size_from_end(const Buffer& buffer, size_t axis) {
  const auto shape = buffer.dimensions();
  return axis <= shape.size() ? shape[shape.size() - axis] : 0;
}

// Whether the buffer holds `batch` arrays of this shape, under any leading axes.
template <class Buffer>
bool holds(const Buffer& buffer, int64_t batch, std::initializer_list<int64_t> shape) {
  size_t axis = shape.size();
  for (int64_t size : shape) {
    if (size_from_end(buffer, axis--) != size) return false;
    batch *= size;
  }
  return int64_t(buffer.element_count()) == batch;
}

}  // namespace
}  // namespace tljax
