// Where the elements of a tensor lie that is not contiguous, such as a channels-last weight.
#pragma once

#include "arithmetic.h"

namespace ddpwatch {

constexpr unsigned kAxes = 4;

// The innermost axis comes first, and unused ones have size 1. There are fewer than 2^32 elements,
// and each lies at a multiple of its size.
struct Strides {
  uint32_t item_bytes;  // 1, 2, 4 or 8; 0 for a contiguous tensor
  uint32_t sizes[kAxes];
  uint32_t steps[kAxes];  // in elements
};

// One element's index along each axis.
struct Position {
  uint32_t index[kAxes];
};

DDPWATCH_INLINE Position position_of(const Strides& strides, uint32_t element) {
  Position position;
  for (unsigned axis = 0; axis < kAxes; ++axis) {
    position.index[axis] = element % strides.sizes[axis];
    element /= strides.sizes[axis];
  }
  return position;
}

// In elements from the first one.
DDPWATCH_INLINE uint64_t distance_of(const Strides& strides, const Position& position) {
  uint64_t distance = 0;
  for (unsigned axis = 0; axis < kAxes; ++axis) {
    distance += uint64_t{position.index[axis]} * strides.steps[axis];
  }
  return distance;
}

// Moves on to the next element in row-major order.
DDPWATCH_INLINE void advance(const Strides& strides, Position& position) {
  bool carry = true;
  for (unsigned axis = 0; axis < kAxes; ++axis) {
    position.index[axis] += carry;
    carry = position.index[axis] == strides.sizes[axis];
    if (carry) position.index[axis] = 0;
  }
}

}  // namespace ddpwatch
