// Reads a span that has strides, through a buffer that stays in the cache.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace ddpwatch::cpu {

constexpr uint64_t kStridedBufferBytes = 256 << 10;

static_assert(kStridedBufferBytes % kSpanAlignment == 0);

template <class Item>
void copy_line(const Item* from, uint64_t from_step, Item* to, uint64_t to_step, uint64_t count) {
  if (from_step == 1 && to_step == 1) return void(std::copy_n(from, count, to));
#pragma GCC unroll 8
  for (uint64_t i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
}

// Copies `count` elements, from the `first` on, in row-major order. Several rows are filled side by
// side, since in a transposed tensor the same cache lines hold them all.
template <class Item>
void collect(const Span& span, uint64_t first, uint64_t count, Item* out) {
  const Strides& strides = span.strides;
  const uint64_t width = strides.sizes[0], across = strides.steps[0], down = strides.steps[1];
  // At least a cache line from each column, and more of short rows.
  const uint64_t most_rows = std::max<uint64_t>(64, 8192 / width) / sizeof(Item);
  for (Position at = position_of(strides, uint32_t(first)); count; advance(strides, at)) {
    const Item* const from = reinterpret_cast<const Item*>(span.data) + distance_of(strides, at);
    const uint64_t columns = std::min(count, width - at.index[0]);
    const uint64_t rows_left = strides.sizes[1] - at.index[1];
    const uint64_t rows = columns < width ? 1 : std::min({most_rows, count / width, rows_left});
    if (across == 1) {
      for (uint64_t row = 0; row < rows; ++row) {
        copy_line(from + row * down, across, out + row * width, 1, columns);
      }
    } else {
      for (uint64_t column = 0; column < columns; ++column) {
        copy_line(from + column * across, down, out + column, width, rows);
      }
    }
    out += rows * columns;
    count -= rows * columns;
    at.index[0] += uint32_t(columns - 1);
    at.index[1] += uint32_t(rows - 1);
  }
}

// Adds the span's bytes from `begin` to `end`, in row-major order, to `sums`.
inline void read_strided(ReadSpan read, const Span& span, uint64_t begin, uint64_t end,
                         uint8_t* buffer, Sums& sums) {
  const uint32_t size = span.strides.item_bytes;
  for (; begin < end; begin += kStridedBufferBytes) {
    Span piece = subspan(span, begin, std::min(end - begin, kStridedBufferBytes));
    piece.data = buffer;
    const uint64_t first = begin / size, count = piece.nbytes / size;
    if (size == 1) collect(span, first, count, buffer);
    if (size == 2) collect(span, first, count, reinterpret_cast<uint16_t*>(buffer));
    if (size == 4) collect(span, first, count, reinterpret_cast<uint32_t*>(buffer));
    if (size == 8) collect(span, first, count, reinterpret_cast<uint64_t*>(buffer));
    read(piece, sums);
  }
}

}  // namespace ddpwatch::cpu
