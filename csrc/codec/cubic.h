// The cubic element type, as fp8comm/kernels/cubic.py defines it. A code q has the root q / 64,
// and stands for that root's cube.
#pragma once

#include "codec/floats.h"

namespace fp8comm {

// Of a float or a vector of them. It is exact for the roots of codes.
template <typename Float>
FP8COMM_INLINE constexpr Float cube(Float root) {
  return root * root * root;
}

constexpr float kRootStep = 1.0f / 64;
constexpr float kTopLevel = cube(127 * kRootStep);
// With r halfway between the roots of two neighbouring codes, the value halfway between their
// levels is r * (r * r + kMidpointBend). None of those operations rounds.
constexpr float kMidpointBend = 0.75f * kRootStep * kRootStep;

}  // namespace fp8comm
