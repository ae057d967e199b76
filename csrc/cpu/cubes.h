// Vectors of magnitudes to the cubic element type's codes.
#pragma once

#include "codec/cubic.h"
#include "cpu/vectors.h"

namespace fp8comm::cpu {
namespace {

// The codes nearest to `sizes`, which lie between 0 and 8.
FP8COMM_INLINE Ints nearest_cubes(Floats sizes) {
  // A float's bits are nearly its logarithm, so `guess` is within 4% of 0.922 / cbrt(size). After
  // one step of Newton's method, `rough * correction` is the cube root to within 0.27%: less than
  // half a code. So it only has to say which midpoint decides.
  const Floats guess = Floats(0x54920000 - thirds_of_high_halves(Ints(sizes)));
  const Floats rough = guess * guess * sizes;
  const Floats correction = multiply_add(-rough, guess, splat(1.963f));
  // From 2^17 on, a float's last place is one code. Just below, it is half of one.
  constexpr float kAnchor = 0x1p17f - kRootStep / 2;
  const Floats counted = multiply_add(rough, correction, splat(kAnchor));
  const Floats between = counted - kAnchor;
  const Floats slope = multiply_add(between, between, splat(kMidpointBend));
  const Ints is_below = Ints(multiply_add(-between, slope, sizes)) >> 31;
  return Ints(counted) - Ints(splat(kAnchor)) + is_below;
}

// One of the two levels around each size: the upper one if the way there exceeds the die.
FP8COMM_INLINE Floats snap_to_cubes(Floats sizes, Floats dice) {
  const Floats nearest = __builtin_convertvector(nearest_cubes(sizes), Floats) * kRootStep;
  const Floats lower = cube(nearest) > sizes ? nearest - kRootStep : nearest;
  const Floats below = cube(lower), above = cube(lower + kRootStep);
  return sizes - below > (above - below) * dice ? above : below;
}

}  // namespace
}  // namespace fp8comm::cpu
