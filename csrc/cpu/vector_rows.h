// Reads a span that has rows. See vector_loop.h for what `Isa` provides.
#pragma once

#include "vector_hash.h"
#include "vector_runs.h"

namespace ddpwatch::cpu {

template <class Isa>
void hash_row(const Span& row, Sums& sums) {
  constexpr unsigned kVectorBytes = sizeof(typename Isa::Words);
  const uint64_t end = row.offset + row.nbytes;
  uint64_t at = row.offset;
  if (at % kUnitBytes) {
    add_part(sums, part_of_unit(row, at / kUnitBytes), at / kUnitBytes);
    at += kUnitBytes - at % kUnitBytes;
  }
  VectorHash<Isa> hash(at);
  for (; at + kVectorBytes <= end; at += kVectorBytes) {
    prefetch(row.data + (at - row.offset));
    hash.add(row.data + (at - row.offset));
  }
  hash.finish(at, sums);
  for (; at + kUnitBytes <= end; at += kUnitBytes) {
    add_unit(sums, load<Unit>(row.data + (at - row.offset)), at / kUnitBytes);
  }
  if (at < end) add_part(sums, part_of_unit(row, at / kUnitBytes), at / kUnitBytes);
}

// Sketches values that lie in one run, as that run with zeros in place of its other values.
template <class Run, class Decoder>
void sketch_part_of_run(const Span& part, typename Run::Totals::Buckets& buckets, Sums& sums) {
  constexpr unsigned kSize = sizeof(typename Decoder::Bits);
  constexpr unsigned kRowBytes = kBuckets * kSize, kRunBytes = kRunValues * kSize;
  // Integer8Run takes off the masks of every row, so it cannot skip any.
  constexpr bool kSkips = !std::is_same_v<Decoder, Int8> && !std::is_same_v<Decoder, UInt8>;
  const unsigned begin = unsigned(part.offset % kRunBytes), end = begin + unsigned(part.nbytes);

  // The run's rows in which the part begins and ends, and one for those that it does not reach.
  alignas(kCacheLine) uint8_t padded[3][kRowBytes];
  const unsigned head = begin / kRowBytes * kRowBytes, tail = end / kRowBytes * kRowBytes;
  if (!kSkips || begin != head || end != tail) {
    memset(padded, 0, sizeof(padded));
    memcpy(padded[0] + begin - head, part.data, (head == tail ? end : head + kRowBytes) - begin);
    if (head != tail) memcpy(padded[1], part.data + tail - begin, end - tail);
  }

  Run run;
#pragma GCC unroll 1
  for (unsigned first = 0; first < kRunValues; first += kGroupRows * kBuckets) {
    const unsigned group = first * kSize;
    if (group >= begin && group + kGroupRows * kRowBytes <= end) {
      const uint8_t* data = part.data + (group - begin);
#pragma GCC unroll 8
      for (unsigned row = 0; row < kGroupRows; ++row) {
        run.add_row(data + row * kRowBytes, first + row * kBuckets, slot(row * kBuckets));
      }
    } else if (!kSkips || (group < end && group + kGroupRows * kRowBytes > begin)) {
#pragma GCC unroll 8
      for (unsigned row = 0; row < kGroupRows; ++row) {
        const unsigned at = group + row * kRowBytes;
        const bool outside = at < head || at >= end, whole = at >= begin && at < tail;
        if (kSkips && outside) continue;
        const uint8_t* data = whole ? part.data + (at - begin) : padded[outside ? 2 : at != head];
        run.add_row(data, first + row * kBuckets, slot(row * kBuckets));
      }
    }
    run.next_group(slot(first ^ (first + kGroupRows * kBuckets) % kRunValues));
  }
  if (__builtin_expect(run.finite(), true)) {
    buckets.add(run.totals(), run_key(part.offset / kRunBytes));
  } else {
    sketch_values(part, sums);
  }
}

template <class Isa, class Sketch>
void for_each_row(const Span& span, Sums& sums, Sketch sketch) {
  for (uint64_t at = 0, offset = span.offset; at < span.nbytes; at += span.row_bytes) {
    const Span row = {span.data + at, span.row_bytes, offset, span.format};
    hash_row<Isa>(row, sums);
    sketch(row);
    offset += span.pitch;
  }
}

template <class Isa>
void read_rows(const Span& span, Sums& sums) {
  bool done = false;
  with_run<Isa>(span.format, [&](auto run, auto decoder) {
    using Run = decltype(run);
    using Decoder = decltype(decoder);
    // With 16-byte vectors, the loops for 8-bit formats would double the time to compile.
    constexpr bool kBuilt = sizeof(typename Isa::Words) > 16 || sizeof(typename Decoder::Bits) > 1;
    constexpr bool kHasZero = !std::is_same_v<Decoder, PowerOfTwo>;  // to pad with
    if constexpr (kBuilt && kHasZero) {
      constexpr unsigned kRunBytes = kRunValues * sizeof(typename Decoder::Bits);
      typename Run::Totals::Buckets buckets;
      for_each_row<Isa>(span, sums, [&](const Span& row) {
        for (uint64_t at = 0; at < row.nbytes;) {
          const Span part = subspan(row, at, kRunBytes - (row.offset + at) % kRunBytes);
          sketch_part_of_run<Run, Decoder>(part, buckets, sums);
          at += part.nbytes;
        }
      });
      buckets.finish(Run::kScale, sums);
      done = true;
    }
  });
  if (!done) for_each_row<Isa>(span, sums, [&](const Span& row) { sketch_values(row, sums); });
}

}  // namespace ddpwatch::cpu
