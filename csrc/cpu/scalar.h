// Value-by-value steps, for tails, rare formats and runs that overflow float32.
#pragma once

#include "../checksum.h"

namespace ddpwatch::cpu {

// Adds a span to the hash and the locator. Its offset is a whole number of units.
void hash_units(const Span& span, Sums& sums);

// Adds a span to the sketch in float64, and notes NaN and Inf. It may start at any value.
void sketch_values(const Span& span, Sums& sums);

// Adds a span to the checksum. Its offset is a whole number of units.
void checksum_units(const Span& span, Sums& sums);

// Where a slot lies if the even ones are kept first.
DDPWATCH_INLINE constexpr unsigned split_place(unsigned s) { return s / 2 + s % 2 * 16; }

struct IntegerMasks {
  alignas(64) uint8_t bytes[kRunValues];  // integer_mask() of each position
  uint16_t sums[kBuckets];                // of those in each slot, at its split_place()
};

// row_signs() as masks to XOR with a run.
struct SignMasks {
  alignas(64) uint32_t wide[kRunValues];
  alignas(64) uint16_t narrow[kRunValues];
  alignas(64) uint8_t float8[kRunValues];
  IntegerMasks integer[2];  // unsigned, signed
};

extern const SignMasks kSignMasks;

struct WordKeys {
  alignas(64) uint64_t keys[kBlockWords];
};

extern const WordKeys kWordKeys;

}  // namespace ddpwatch::cpu
