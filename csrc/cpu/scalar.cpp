#include "scalar.h"

#include <algorithm>

namespace ddpwatch::cpu {
namespace {

SignMasks make_sign_masks() {
  SignMasks masks = {};
  for (unsigned position = 0; position < kRunValues; ++position) {
    const uint32_t negated = row_signs(position / kBuckets) >> position % kBuckets & 1;
    masks.wide[position] = negated << 31;
    masks.narrow[position] = uint16_t(negated << 15);
    masks.float8[position] = uint8_t(negated << 7);
    for (const bool is_signed : {false, true}) {
      IntegerMasks& integer = masks.integer[is_signed];
      integer.bytes[position] = integer_mask(is_signed, negated);
      integer.sums[split_place(slot(position))] += integer.bytes[position];
    }
  }
  return masks;
}

WordKeys make_word_keys() {
  WordKeys table;
  for (unsigned place = 0; place < kBlockWords; ++place) table.keys[place] = word_key(place);
  return table;
}

// Padded with zeros at the span's end.
Unit unit_at(const Span& span, uint64_t at) {
  Unit unit = {};
  memcpy(&unit, span.data + at, std::min<uint64_t>(kUnitBytes, span.nbytes - at));
  return unit;
}

double flip(double value, uint64_t negated) {
  return bit_cast<double>(bit_cast<uint64_t>(value) ^ negated << 63);
}

template <class Decoder>
void sketch_run(const uint8_t* data, unsigned begin, unsigned end, uint64_t run, Sums& sums) {
  double slots[kBuckets] = {};
  for (unsigned row = begin / kBuckets * kBuckets; row < end; row += kBuckets) {
    const unsigned columns = std::min(end - row, kBuckets);
    for (unsigned column = std::max(begin, row) - row; column < columns; ++column) {
      typename Decoder::Bits bits;
      memcpy(&bits, data + (row + column - begin) * sizeof(bits), sizeof(bits));
      const double value = double(Decoder::decode(bits));
      if (is_finite(value)) {
        slots[slot(row) ^ column] += flip(value, kSignMasks.wide[row + column] >> 31);
      } else {
        sums.flags |= kNonFinite;
      }
    }
  }
  const RunKey placing = run_key(run);
  for (unsigned s = 0; s < kBuckets; ++s) {
    sums.sketch[s ^ placing.shuffle] += flip(slots[s], placing.signs >> s & 1);
  }
}

}  // namespace

const SignMasks kSignMasks = make_sign_masks();
const WordKeys kWordKeys = make_word_keys();

void hash_units(const Span& span, Sums& sums) {
  for (uint64_t at = 0; at < span.nbytes; at += kUnitBytes) {
    add_unit(sums, unit_at(span, at), (span.offset + at) / kUnitBytes);
  }
}

void checksum_units(const Span& span, Sums& sums) {
  for (uint64_t at = 0; at < span.nbytes; at += kUnitBytes) {
    const Unit unit = unit_at(span, at);
    sums.mixed += unit_checksum(unit, (span.offset + at) / kUnitBytes);
    sums.flags |= checksum_flags(unit.low | unit.high, span.format);
  }
}

void sketch_values(const Span& span, Sums& sums) {
  with_decoder(span.format, [&](auto decoder) {
    using Decoder = decltype(decoder);
    constexpr uint64_t kSize = sizeof(typename Decoder::Bits);
    constexpr uint64_t kRunBytes = kRunValues * kSize;
    for (uint64_t at = 0; at < span.nbytes;) {
      const unsigned begin = unsigned((span.offset + at) % kRunBytes / kSize);
      const Span run = subspan(span, at, kRunBytes - begin * kSize);
      const unsigned end = begin + unsigned(run.nbytes / kSize);
      sketch_run<Decoder>(run.data, begin, end, run.offset / kRunBytes, sums);
      at += run.nbytes;
    }
  });
}

}  // namespace ddpwatch::cpu
