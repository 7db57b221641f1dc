// Hashes a few runs of a tensor into one token, for the step history. The CPU and the GPU share
// this arithmetic. Tokens are compared only within one job, so it may change between releases.
#pragma once

#include "formats.h"

namespace ddpwatch {

constexpr unsigned kSampleRunWords = 8;

// A token's low bits. The others are its hash.
constexpr uint64_t kTokenWritten = 1;
constexpr uint64_t kTokenNonFinite = 2;
constexpr uint64_t kTokenNonZero = 4;
constexpr unsigned kTokenFlagBits = 3;

enum Place : uint8_t { kUnreadable, kHost, kDevice };

struct SampleTask {
  const uint8_t* data;  // contiguous, and perhaps unaligned
  uint64_t nbytes;
  Format format;
  uint16_t column;  // of its token in the row
  uint8_t runs;     // 0 asks for the value of a float32 or float64 scalar, in place of a token
  Place place;
};

struct SampleSums {
  uint64_t mixed, flags;
};

DDPWATCH_INLINE uint64_t sampled_words(const SampleTask& task) {
  const uint64_t all = (task.nbytes + 7) / 8, wanted = uint64_t{task.runs} * kSampleRunWords;
  return all < wanted ? all : wanted;
}

// In words. The runs are spread evenly, from the tensor's first word to its last.
DDPWATCH_INLINE uint64_t run_start(const SampleTask& task, unsigned run) {
  const uint64_t skipped = (task.nbytes + 7) / 8 - sampled_words(task);
  return run * kSampleRunWords + (run ? skipped * run / (task.runs - 1u) : 0);
}

// The exponent bits of a word's values, in the formats whose highest exponent is NaN or Inf.
DDPWATCH_INLINE uint64_t exponent_bits(Format format) {
  // clang-format off
  switch (format) {
    case Format::kFloat64:  return 0x7FF0000000000000;
    case Format::kFloat32:  return 0x7F8000007F800000;
    case Format::kBFloat16: return 0x7F807F807F807F80;
    case Format::kFloat16:  return 0x7C007C007C007C00;
    default:                return 0;
  }
  // clang-format on
}

// The tensor's last word may be short.
DDPWATCH_INLINE uint64_t word_at(const SampleTask& task, uint64_t index) {
  const uint8_t* const data = task.data + 8 * index;
  const uint64_t left = task.nbytes - 8 * index;
  uint64_t word = 0;
  if (left >= 8) {
    memcpy(&word, data, 8);
  } else {
    for (unsigned i = 0; i < left; ++i) word |= uint64_t{data[i]} << 8 * i;
  }
  return word;
}

// Reads every `stride`-th of the sample's runs, from the `first` on.
DDPWATCH_INLINE SampleSums sample_sums(const SampleTask& task, unsigned first, unsigned stride) {
  const uint64_t words = sampled_words(task), exponents = exponent_bits(task.format);
  const uint64_t lowest = exponents & ~(exponents << 1);
  uint64_t mixed = 0, seen = 0, carries = 0;
  for (unsigned run = first; run * kSampleRunWords < words; run += stride) {
    const uint64_t start = run_start(task, run), left = words - run * kSampleRunWords;
    const uint64_t end = start + (left < kSampleRunWords ? left : kSampleRunWords);
    for (uint64_t index = start; index < end; ++index) {
      const uint64_t word = word_at(task, index), keyed = word ^ key(index);
      const uint64_t product = (keyed ^ keyed >> 31) * kKeyStep;
      mixed += (product ^ product >> 32) * kKeyStep;
      seen |= word;
      carries |= (word & exponents) + lowest;  // Only the highest exponent carries into the sign.
    }
  }
  const uint64_t non_finite = carries & ~exponents ? kTokenNonFinite : 0;
  return {mixed, non_finite | (seen & magnitude_bits(task.format) ? kTokenNonZero : 0)};
}

// A word of 0 has not been written, so a value of 0 is given as -0.
DDPWATCH_INLINE uint64_t word_of(double value) {
  return value == 0 ? uint64_t{1} << 63 : bit_cast<uint64_t>(value);
}

DDPWATCH_INLINE uint64_t token_of(const SampleTask& task, SampleSums sums) {
  if (task.runs) {
    return mix(sums.mixed + task.nbytes) << kTokenFlagBits | sums.flags | kTokenWritten;
  }
  double value = 0;
  if (task.format == Format::kFloat64) {
    memcpy(&value, task.data, sizeof(value));
  } else {
    float narrow;
    memcpy(&narrow, task.data, sizeof(narrow));
    value = narrow;
  }
  return word_of(value);
}

}  // namespace ddpwatch
