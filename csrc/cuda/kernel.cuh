// One block reads one chunk of one span and adds it to that span's sums.
#pragma once

#include "checksum.cuh"
#include "tiles.cuh"

namespace ddpwatch::cuda {

// Sketches a unit value by value, in float64, except for its first `skipped` bytes.
template <class Decoder>
DDPWATCH_DEVICE void sketch_unit(Unit unit, uint64_t offset, uint32_t left, Thread& thread,
                                 unsigned skipped = 0) {
  using Bits = typename Decoder::Bits;
  const uint64_t first = offset / sizeof(Bits);
  const unsigned position = unsigned(first % kRunValues);
  const RunKey placing = run_key(first / kRunValues);
  const uint32_t negated = row_signs(position / kBuckets) >> position % kBuckets;
#pragma unroll 1
  for (unsigned i = skipped / sizeof(Bits);
       i < kUnitBytes / sizeof(Bits) && i < left / sizeof(Bits); ++i) {
    const double value = double(Decoder::decode(value_bits<Bits>(unit, i)));
    const unsigned s = slot(position) ^ i;
    if (is_finite(value)) {
      thread.bucket(s ^ placing.shuffle) +=
          (negated >> i ^ placing.signs >> s) & 1 ? -value : value;
    } else {
      thread.flags |= kNonFinite;
    }
  }
}

// Turns the narrow buckets into wide ones. If any in the warp is not finite, clears them all
// instead and returns false. Every thread of the warp must call it.
DDPWATCH_DEVICE bool widen_buckets(Thread& thread) {
  float sums[kBuckets], total = 0;
#pragma unroll
  for (unsigned b = 0; b < kBuckets; ++b) total += sums[b] = thread.narrow_bucket(b);
  const bool finite = __all_sync(kAllLanes, is_finite(total));
  __syncwarp();  // also keeps the compiler from moving a float64 store before a float32 load
#pragma unroll
  for (unsigned b = 0; b < kBuckets; ++b) thread.bucket(b) = finite ? sums[b] : 0;
  return finite;
}

DDPWATCH_DEVICE void fingerprint_chunk(const Span& chunk, Thread& thread) {
  for (unsigned b = 0; b < kBuckets; ++b) thread.narrow_bucket(b) = 0;
  const uint32_t hashed = read_whole_tiles(chunk, thread);
  // If a sum is not finite, either a value is not or float32 overflowed. Only the values can tell.
  const uint32_t sketched = widen_buckets(thread) ? hashed : 0;
  for_each_unit(chunk, sketched, thread, [&](Unit unit, uint32_t at) {
    if (at >= hashed) add_unit(thread, unit, (chunk.offset + at) / kUnitBytes);
    with_decoder(chunk.format, [&](auto decoder) {
      sketch_unit<decltype(decoder)>(unit, chunk.offset + at, uint32_t(chunk.nbytes) - at, thread);
    });
  });
}

DDPWATCH_DEVICE unsigned long long* atomic(uint64_t& word) {
  return reinterpret_cast<unsigned long long*>(&word);
}

// These two add the warp's sums to `result`. Every thread of the warp must call them.
DDPWATCH_DEVICE void publish_exact_parts(Thread& thread, Sums& result) {
  for (unsigned distance = kWarpSize / 2; distance > 0; distance /= 2) {
    thread.mixed += __shfl_xor_sync(kAllLanes, thread.mixed, distance);
    thread.moment += __shfl_xor_sync(kAllLanes, thread.moment, distance);
    thread.parity[0] ^= __shfl_xor_sync(kAllLanes, thread.parity[0], distance);
    thread.parity[1] ^= __shfl_xor_sync(kAllLanes, thread.parity[1], distance);
    thread.flags |= uint32_t(__shfl_xor_sync(kAllLanes, thread.flags, distance));
  }
  if (thread.lane == 0) {
    atomicAdd(atomic(result.mixed), thread.mixed);
    atomicAdd(atomic(result.moment), thread.moment);
    atomicXor(atomic(result.parity[0]), thread.parity[0]);
    atomicXor(atomic(result.parity[1]), thread.parity[1]);
    if (thread.flags) atomicOr(atomic(result.flags), uint64_t{thread.flags});
  }
}

DDPWATCH_DEVICE void publish_sketch(Thread& thread, Sums& result) {
  // Lane b sums bucket b over the warp's columns, starting at its own so that banks differ.
  static_assert(kBuckets == kWarpSize);
  __syncwarp();
  const Bucket* row = thread.buckets + thread.lane * kThreads + thread.warp * kWarpSize;
  double sum = 0;
  for (unsigned i = 0; i < kWarpSize; ++i) sum += row[(thread.lane + i) % kWarpSize].wide;
  atomicAdd(&result.sketch[thread.lane], sum);
}

// `results` starts as zeros.
static __global__ void __launch_bounds__(kThreads, 4)
    fingerprint_kernel(const Task* tasks, uint32_t count, uint32_t chunk_bytes, Sums* results) {
  __shared__ Bucket buckets[kBuckets * kThreads];

  const uint32_t index = find_task(tasks, count, blockIdx.x);
  const Task task = tasks[index];
  const uint64_t begin = uint64_t{blockIdx.x - task.first_block} * chunk_bytes;
  const Span chunk = subspan(task.span, begin, chunk_bytes);

  Thread thread{threadIdx.x % kWarpSize, threadIdx.x / kWarpSize, buckets};
  // Warps never wait for each other, so one without a tile may leave.
  if (thread.warp * kTileBytes >= chunk.nbytes) return;

  if (chunk.checksum_only) {
    checksum_chunk(chunk, thread);
  } else {
    fingerprint_chunk(chunk, thread);
    publish_sketch(thread, results[index]);
  }
  publish_exact_parts(thread, results[index]);
  if (threadIdx.x == 0) atomicAdd(atomic(results[index].nbytes), chunk.nbytes);
}

}  // namespace ddpwatch::cuda
