// One product by tljax or by ggml, between two marks in the trace. Usage: products tljax|ggml Q4_K|Q6_K ROWS
// The operands are zeros, since neither side branches on them, and x is already rounded.
#include <cstdlib>
#include <string_view>
#include <vector>

#include "int8_product.h"

using namespace tljax;

// The kernels that ggml chooses for its repacked weights.
#ifdef SQUARES
#define GGML(kind, type) ggml_##kind##_##type##_8x8_q8_K
#else
#define GGML(kind, type) ggml_##kind##_##type##_8x4_q8_K
#endif

using Kernel = void(int k, float* out, size_t stride, const void* w, const void* x, int rows, int columns);

extern "C" {
Kernel GGML(gemv, q4_K), GGML(gemm, q4_K), GGML(gemv, q6_K), GGML(gemm, q6_K);
__attribute__((noinline)) void mark() { asm volatile(""); }
}

template <class F>
void run(bool ours, int rows, Kernel* theirs) {
  constexpr int kColumns = COLUMNS, kDepth = DEPTH;
  std::vector<uint32_t> weights(kTileRows * kDepth);
  std::vector<float> x(rows * kDepth), out(rows * kColumns);
  const RoundedRows<F> rounded({x.data(), rows, kDepth});
  const Weights w{weights.data(), kColumns, kDepth, kDepth / F::kValues * F::kBytes / 4};
  mark();
  if (ours) int8_forward(rounded, w, {out.data(), rows, kColumns});
  else theirs(kDepth, out.data(), kColumns, weights.data(), x.data(), rows, kColumns);
  mark();
}

int main(int, char** arguments) {
  const bool ours = arguments[1] == std::string_view("tljax");
  const int rows = std::atoi(arguments[3]);
  if (arguments[2] == std::string_view("Q4_K")) run<Q4_K>(ours, rows, rows == 1 ? GGML(gemv, q4_K) : GGML(gemm, q4_K));
  else run<Q6_K>(ours, rows, rows == 1 ? GGML(gemv, q6_K) : GGML(gemm, q6_K));
}
