#pragma once

#include <cstdint>

#include "formats.h"
#include "strides.h"

namespace ddpwatch {

// Spans start at multiples of this within their tensor, which is a run's start in every format.
constexpr uint64_t kSpanAlignment = kRunValues * sizeof(double);

// A row is read by one thread or one GPU block, so a longer one is given as spans without rows.
constexpr uint64_t kLongestRow = 1 << 20;

// Contiguous memory that holds a tensor's logical bytes from `offset` on. `data` may be unaligned.
struct Span {
  const uint8_t* data;
  uint64_t nbytes;
  uint64_t offset;
  Format format;
  bool checksum_only = false;
  // If not 0, the span is part of a shard: rows of this many bytes that follow each other in memory
  // and lie `pitch` bytes apart in the tensor. `offset` may then be that of any value. A word that
  // a row holds only in part is left out of `mixed` and `moment`, for the caller to complete.
  uint64_t row_bytes = 0, pitch = 0;
  // If it has an item size, the span is a whole tensor that is not contiguous, and has no rows.
  Strides strides = {};
};

// Added to a span's format where Python passes it as a number.
constexpr uint64_t kChecksumRequest = 1 << 8;

// Up to `nbytes` of the span, from `begin` on.
DDPWATCH_INLINE Span subspan(const Span& span, uint64_t begin, uint64_t nbytes) {
  const uint64_t left = span.nbytes - begin;
  return {span.data + begin, left < nbytes ? left : nbytes, span.offset + begin, span.format,
          span.checksum_only};
}

// `count` rows of a span that has rows, from row `first` on.
DDPWATCH_INLINE Span rows_of(const Span& span, uint64_t first, uint64_t count) {
  Span rows = subspan(span, first * span.row_bytes, count * span.row_bytes);
  rows.offset = span.offset + first * span.pitch;
  rows.row_bytes = span.row_bytes;
  rows.pitch = span.pitch;
  return rows;
}

// The bytes from `begin` to `end` of a unit. The others are 0.
struct UnitPart {
  Unit unit;
  unsigned begin, end;
};

// What a row holds of the tensor's `index`-th unit, which it must overlap.
DDPWATCH_INLINE UnitPart part_of_unit(const Span& row, uint64_t index) {
  const uint64_t first = index * kUnitBytes, left = row.offset + row.nbytes - first;
  UnitPart part = {{0, 0},
                   row.offset > first ? unsigned(row.offset - first) : 0,
                   left < kUnitBytes ? unsigned(left) : kUnitBytes};
  for (unsigned i = part.begin; i < part.end; ++i) {
    const uint64_t byte = uint64_t{row.data[first + i - row.offset]} << i % 8 * 8;
    part.unit.low |= i < 8 ? byte : 0;
    part.unit.high |= i < 8 ? 0 : byte;
  }
  return part;
}

template <class Total>
DDPWATCH_INLINE void add_part(Total& total, const UnitPart& part, uint64_t index) {
  uint64_t mixed = 0;
  if (part.begin == 0 && part.end >= 8) mixed += mix(part.unit.low + key(2 * index));
  if (part.begin <= 8 && part.end == kUnitBytes) mixed += mix(part.unit.high + key(2 * index + 1));
  total.mixed += mixed;
  total.moment += index * mixed;
  total.parity[0] ^= part.unit.low;
  total.parity[1] ^= part.unit.high;
}

}  // namespace ddpwatch
