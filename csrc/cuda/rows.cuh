// Reads spans that have rows. A block takes the rows that start in its chunk.
#pragma once

#include "kernel.cuh"

namespace ddpwatch::cuda {

DDPWATCH_DEVICE void read_unit_of_row(const Span& row, uint64_t index, Thread& thread) {
  const uint64_t first = index * kUnitBytes, end = row.offset + row.nbytes;
  if (first >= end) return;
  const bool whole = first >= row.offset && first + kUnitBytes <= end;
  const UnitPart part =
      whole ? UnitPart{load_any_unit(row.data + (first - row.offset), kUnitBytes), 0, kUnitBytes}
            : part_of_unit(row, index);
  add_part(thread, part, index);
  with_decoder(row.format, [&](auto decoder) {
    sketch_unit<decltype(decoder)>(part.unit, first, part.end, thread, part.begin);
  });
}

// `results` starts as zeros.
static __global__ void __launch_bounds__(kThreads, 4)
    rows_kernel(const Task* tasks, uint32_t count, uint32_t chunk_bytes, Sums* results) {
  __shared__ Bucket buckets[kBuckets * kThreads];

  const uint32_t index = find_task(tasks, count, blockIdx.x);
  const Span span = tasks[index].span;
  const uint64_t begin = uint64_t{blockIdx.x - tasks[index].first_block} * chunk_bytes;
  const uint64_t end = begin + subspan(span, begin, chunk_bytes).nbytes;
  const uint64_t first_row = (begin + span.row_bytes - 1) / span.row_bytes;
  const uint32_t rows = uint32_t((end + span.row_bytes - 1) / span.row_bytes - first_row);
  if (rows == 0) return;

  Thread thread{threadIdx.x % kWarpSize, threadIdx.x / kWarpSize, buckets};
  for (unsigned b = 0; b < kBuckets; ++b) thread.bucket(b) = 0;
  const uint32_t units = uint32_t(span.row_bytes / kUnitBytes) + 2;  // the most that a row overlaps
  for (uint32_t item = threadIdx.x; item < rows * units; item += kThreads) {
    const Span row = rows_of(span, first_row + item / units, 1);
    read_unit_of_row(row, row.offset / kUnitBytes + item % units, thread);
  }
  publish_sketch(thread, results[index]);
  publish_exact_parts(thread, results[index]);
  if (threadIdx.x == 0) atomicAdd(atomic(results[index].nbytes), rows * span.row_bytes);
}

}  // namespace ddpwatch::cuda
