// The speed limit for any check: reads every byte once and does next to nothing with it.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr unsigned kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr unsigned kVectorBytes = 32;
#else
constexpr unsigned kVectorBytes = 16;
#endif

typedef uint64_t Words __attribute__((vector_size(kVectorBytes)));

struct Piece {
  const uint8_t* data;
  uint64_t nbytes;
};

uint64_t sum(Piece piece) {
  Words sums[4] = {};
  uint64_t at = 0, total = 0;
  while (at + sizeof(sums) <= piece.nbytes) {
    for (Words& running : sums) {
      Words words;
      memcpy(&words, piece.data + at, sizeof(words));
      running += words;
      at += sizeof(words);
    }
  }
  for (; at + 8 <= piece.nbytes; at += 8) {
    uint64_t word;
    memcpy(&word, piece.data + at, 8);
    total += word;
  }
  for (; at < piece.nbytes; ++at) total += piece.data[at];
  const Words all = sums[0] + sums[1] + sums[2] + sums[3];
  for (unsigned lane = 0; lane < kVectorBytes / 8; ++lane) total += all[lane];
  return total;
}

}  // namespace

// Returns the sum of the pieces' words, so that no load can be optimised away.
extern "C" uint64_t read_loop(const Piece* pieces, uint64_t count, unsigned threads) {
  const uint64_t batch = 1 + count / (64 * threads);
  std::atomic<uint64_t> next = 0, total = 0;
  const auto work = [&] {
    uint64_t own = 0;
    for (uint64_t first; (first = next.fetch_add(batch)) < count;) {
      for (uint64_t i = first; i < std::min(first + batch, count); ++i) own += sum(pieces[i]);
    }
    total += own;
  };
  std::vector<std::thread> helpers;
  while (helpers.size() + 1 < threads) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
  return total;
}
