// Blocks, warps and atomics on the CPU. Each CUDA thread is a real thread; blocks run in turn.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

// UBSan reports a load of this from an address that would fault on a GPU.
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline thread_local dim3 blockIdx, threadIdx;

namespace shim {

// std::barrier spins and yields, which is slow with hundreds of threads on a few busy cores.
class Barrier {
 public:
  explicit Barrier(unsigned threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void arrive_and_wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct Warp {
  Barrier barrier{32};
  uint64_t registers[2][32];
};

inline thread_local Warp* warp;
inline thread_local unsigned shuffles;

// If not 0, only this many blocks run, the last ones: a grid over gigabytes would take hours.
inline unsigned block_limit = 0;

inline void run_grid(unsigned blocks, unsigned block_size, const std::function<void()>& kernel) {
  const unsigned first = block_limit && block_limit < blocks ? blocks - block_limit : 0;
  std::vector<Warp> warps((block_size + 31) / 32);
  Barrier end_of_block(block_size);
  std::vector<std::jthread> threads;
  for (unsigned index = 0; index < block_size; ++index) {
    threads.emplace_back([&, index] {
      threadIdx.x = index;
      warp = &warps[index / 32];
      for (blockIdx.x = first; blockIdx.x < blocks; ++blockIdx.x) {
        kernel();
        end_of_block.arrive_and_wait();
      }
    });
  }
}

}  // namespace shim

inline void __syncwarp() { shim::warp->barrier.arrive_and_wait(); }
inline void __threadfence_system() {}

// Two sets of registers in turn, so that one barrier for each shuffle is enough.
inline uint64_t __shfl_xor_sync(unsigned, uint64_t value, unsigned distance) {
  uint64_t* registers = shim::warp->registers[shim::shuffles++ % 2];
  registers[threadIdx.x % 32] = value;
  __syncwarp();
  return registers[threadIdx.x % 32 ^ distance];
}

inline bool __all_sync(unsigned mask, bool holds) {
  for (unsigned distance = 16; distance > 0; distance /= 2) {
    holds &= __shfl_xor_sync(mask, holds, distance);
  }
  return holds;
}

// Each hexadecimal digit of `selector` names one of the eight bytes of `high` and `low`.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (unsigned i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline void atomicAdd(double* to, double value) { std::atomic_ref(*to) += value; }
inline void atomicAdd(unsigned long long* to, uint64_t value) { std::atomic_ref(*to) += value; }
inline void atomicXor(unsigned long long* to, uint64_t value) { std::atomic_ref(*to) ^= value; }
inline void atomicOr(unsigned long long* to, uint64_t value) { std::atomic_ref(*to) |= value; }
