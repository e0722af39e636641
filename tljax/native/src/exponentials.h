// The exponential and tanh of attention's scores, for both attention kernels.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace tljax {

// e^x for x <= 0, to about one part in ten million.
INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(0x1.8p23f + 127)), power = shifted - (0x1.8p23f + 127);
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return select(x < -87.f, Floats{}, series * Floats(Words(shifted) << 23));
}

INLINE Floats tanh_of(Floats x) {
  const Floats size = select(x < 0.f, -x, x), decay = exp_of_negative(size * -2.f), square = x * x;
  const Floats far = (1.f - decay) / (1.f + decay);
  // Near zero that difference cancels, and a large soft cap would magnify its error.
  Floats near = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) near = fma(near, square, splat(term));
  return select(size < .25f, near * x, select(x < 0.f, -far, far));
}

// A NaN in `value` is passed over. It returns when the score is exponentiated.
INLINE Floats raised(Floats peak, Floats value) { return value > peak ? value : peak; }

}  // namespace tljax
