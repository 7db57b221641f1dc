// Prints how many vector additions a second one core can make: no vector instruction is cheaper.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>

#ifdef __AVX512F__
typedef uint64_t Words __attribute__((vector_size(64)));
#else
typedef uint64_t Words __attribute__((vector_size(32)));
#endif

int main() {
  constexpr unsigned kPerTurn = 16, kTurns = 1 << 18;
  const Words ones = Words{} + 1;
  double best = 0;
  for (unsigned round = 0; round < 300; ++round) {
    const auto began = std::chrono::steady_clock::now();
    for (unsigned turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 16
      for (unsigned i = 0; i < kPerTurn; ++i) {
        Words sum;
        asm volatile("vpaddq %1, %1, %0" : "=&v"(sum) : "v"(ones));
      }
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    best = std::max(best, kPerTurn * kTurns / seconds.count());
  }
  printf("%g\n", best);
}
