// The step history's kernel: one warp for each sampled tensor.
#pragma once

#include "../sample.h"
#include "plan.h"

namespace ddpwatch::cuda {

// Passed by value, so that a launch needs no copy and no device memory.
struct SampleTasks {
  static constexpr unsigned kCapacity = 48;
  SampleTask tasks[kCapacity];
};

// `row` is pinned host memory. Each token is one store, so the host never reads half of one.
__global__ void sample_kernel(const SampleTasks all, volatile uint64_t* row) {
  const SampleTask task = all.tasks[blockIdx.x];
  SampleSums sums = sample_sums(task, threadIdx.x, kWarpSize);
  for (unsigned distance = kWarpSize / 2; distance > 0; distance /= 2) {
    sums.mixed += __shfl_xor_sync(0xFFFFFFFF, sums.mixed, distance);
    sums.flags |= __shfl_xor_sync(0xFFFFFFFF, sums.flags, distance);
  }
  if (threadIdx.x == 0) row[task.column] = token_of(task, sums);
}

}  // namespace ddpwatch::cuda
