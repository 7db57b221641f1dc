// The outer loop of every CPU kernel. Each instruction set's file supplies an `Isa` with:
//
//   Words, Ints, Floats   vectors of uint64, uint32 and float, all of one size
//   multiply(a, b)        the products of the words' low halves; b is kMultiplier by default
//   swap(w)               each word with its halves swapped
//   permute(v, by)        lane i of the result is lane i ^ by of v
//   any(v)                whether a lane of a comparison's result is set
//   load_halves(p)        float16 values widened to Floats
//   load_bytes(p)         uint8 values widened to Ints
//   Narrow                a type with Ints of at most 32 bytes, and permute() and any() for them
#pragma once

#include "scalar.h"
#include "vector_checksum.h"
#include "vector_hash.h"
#include "vector_rows.h"
#include "vector_runs.h"

namespace ddpwatch::cpu {

// Hashes and sketches the span's whole runs in one pass. Returns the bytes that they cover.
// It is not inlined, so that benchmarks/cpu_instructions.py finds each format's loop by name.
template <class Isa, class Run, class Decoder>
[[gnu::noinline]] uint64_t read_runs(const Span& span, Sums& sums) {
  constexpr unsigned kVectorBytes = sizeof(typename Isa::Words);
  constexpr unsigned kRowBytes = kBuckets * sizeof(typename Decoder::Bits);
  constexpr unsigned kRunBytes = kBuckets * kRowBytes;
  const uint64_t covered = span.nbytes / kRunBytes * kRunBytes;
  if (covered == 0) return 0;

  VectorHash<Isa> hash(span.offset);
  typename Run::Totals::Buckets buckets;
  for (uint64_t at = 0; at < covered; at += kRunBytes) {
    const uint8_t* data = span.data + at;
    Run run;
#pragma GCC unroll 1
    for (unsigned first = 0; first < kRunValues; first += kGroupRows * kBuckets) {
#pragma GCC unroll 8
      for (unsigned row = 0; row < kGroupRows; ++row, data += kRowBytes) {
#pragma GCC unroll 8
        for (unsigned i = 0; i < kRowBytes; i += kVectorBytes) {
          const unsigned in_group = row * kRowBytes + i;
          if (in_group % kCacheLine == 0) prefetch(data + i);
          if (in_group % kVectorBytes == 0) hash.add(data + i);  // a vector may span two rows
        }
        run.add_row(data, first + row * kBuckets, slot(row * kBuckets));
      }
      run.next_group(slot(first ^ (first + kGroupRows * kBuckets) % kRunValues));
    }
    if (__builtin_expect(run.finite(), true)) {
      buckets.add(run.totals(), run_key((span.offset + at) / kRunBytes));
    } else {
      // Either a value is not finite or the float32 sums overflowed. Only the values can tell.
      sketch_values(subspan(span, at, kRunBytes), sums);
    }
  }
  hash.finish(span.offset + covered, sums);
  buckets.finish(Run::kScale, sums);
  return covered;
}

// Hashes with vectors and sketches value by value, in pieces that stay in the first-level cache.
template <class Isa>
void read_rest(const Span& span, Sums& sums) {
  constexpr unsigned kVectorBytes = sizeof(typename Isa::Words);
  for (uint64_t begin = 0; begin < span.nbytes; begin += kSpanAlignment) {
    const Span piece = subspan(span, begin, kSpanAlignment);
    VectorHash<Isa> hash(piece.offset);
    uint64_t at = 0;
    for (; at + kVectorBytes <= piece.nbytes; at += kVectorBytes) {
      prefetch(piece.data + at);
      hash.add(piece.data + at);
    }
    hash.finish(piece.offset + at, sums);
    hash_units(subspan(piece, at, kVectorBytes), sums);
    sketch_values(piece, sums);
  }
}

template <class Isa>
void read_span(const Span& span, Sums& sums) {
  if (span.checksum_only) {
    checksum_span<Isa>(span, sums);
  } else if (span.row_bytes) {
    read_rows<Isa>(span, sums);
  } else {
    uint64_t covered = 0;
    with_run<Isa>(span.format, [&](auto run, auto decoder) {
      covered = read_runs<Isa, decltype(run), decltype(decoder)>(span, sums);
    });
    read_rest<Isa>(subspan(span, covered, span.nbytes), sums);
  }
  sums.nbytes += span.nbytes;
}

}  // namespace ddpwatch::cpu
