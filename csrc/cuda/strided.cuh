// Reads spans that have strides. Each thread collects the elements of a unit from where they lie.
#pragma once

#include "kernel.cuh"

namespace ddpwatch::cuda {

DDPWATCH_DEVICE uint64_t load_item(const uint8_t* data, unsigned item_bytes) {
  if (item_bytes == 1) return __ldg(data);
  if (item_bytes == 2) return __ldg(reinterpret_cast<const uint16_t*>(data));
  const uint32_t* const halves = reinterpret_cast<const uint32_t*>(data);
  return __ldg(halves) | (item_bytes == 8 ? uint64_t{__ldg(halves + 1)} << 32 : 0);
}

// The unit whose first byte is the tensor's `at`-th, padded with zeros after `nbytes`.
DDPWATCH_DEVICE Unit collect_unit(const Span& span, uint64_t at, unsigned nbytes) {
  const Strides& strides = span.strides;
  Position position = position_of(strides, uint32_t(at / strides.item_bytes));
  Unit unit = {0, 0};
  for (unsigned byte = 0; byte < nbytes; byte += strides.item_bytes) {
    const uint8_t* const item = span.data + distance_of(strides, position) * strides.item_bytes;
    const uint64_t bits = load_item(item, strides.item_bytes) << byte % 8 * 8;
    unit.low |= byte < 8 ? bits : 0;
    unit.high |= byte < 8 ? 0 : bits;
    advance(strides, position);
  }
  return unit;
}

// `results` starts as zeros.
static __global__ void __launch_bounds__(kThreads, 4)
    strided_kernel(const Task* tasks, uint32_t count, uint32_t chunk_bytes, Sums* results) {
  __shared__ Bucket buckets[kBuckets * kThreads];

  const uint32_t index = find_task(tasks, count, blockIdx.x);
  const Span span = tasks[index].span;
  const uint64_t begin = uint64_t{blockIdx.x - tasks[index].first_block} * chunk_bytes;
  const uint32_t nbytes = uint32_t(subspan(span, begin, chunk_bytes).nbytes);

  Thread thread{threadIdx.x % kWarpSize, threadIdx.x / kWarpSize, buckets};
  for (unsigned b = 0; b < kBuckets; ++b) thread.bucket(b) = 0;
  for (uint32_t done = threadIdx.x * kUnitBytes; done < nbytes; done += kThreads * kUnitBytes) {
    const uint64_t at = begin + done;
    const unsigned left = nbytes - done < kUnitBytes ? nbytes - done : kUnitBytes;
    const Unit unit = collect_unit(span, at, left);
    if (span.checksum_only) {
      thread.mixed += unit_checksum(unit, at / kUnitBytes);
      thread.flags |= uint32_t(checksum_flags(unit.low | unit.high, span.format));
    } else {
      add_unit(thread, unit, at / kUnitBytes);
      with_decoder(span.format,
                   [&](auto decoder) { sketch_unit<decltype(decoder)>(unit, at, left, thread); });
    }
  }
  if (!span.checksum_only) publish_sketch(thread, results[index]);
  publish_exact_parts(thread, results[index]);
  if (threadIdx.x == 0) atomicAdd(atomic(results[index].nbytes), uint64_t{nbytes});
}

}  // namespace ddpwatch::cuda
