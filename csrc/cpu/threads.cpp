#include "threads.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "strided.h"

namespace ddpwatch::cpu {
namespace {

constexpr uint64_t kTaskBytes = 1 << 20;
// Starting a thread costs about as much as reading half a megabyte.
constexpr uint64_t kBytesPerThread = 2 << 20;

static_assert(kTaskBytes % kSpanAlignment == 0);

// Hands out about kTaskBytes at a time, so that a slow or late thread delays nobody.
class Work {
 public:
  Work(ReadSpan read, const std::vector<Span>& spans, Sums* results)
      : read_(read), spans_(spans), results_(results) {}

  // `buffer` is this thread's own, for spans with strides.
  void run(uint8_t* buffer) {
    std::unique_lock lock(mutex_);
    while (next_ < spans_.size()) {
      if (spans_[next_].nbytes > kTaskBytes) {
        read_piece_of_large_span(lock, buffer);
      } else {
        read_small_spans(lock, buffer);
      }
    }
  }

 private:
  void read_piece_of_large_span(std::unique_lock<std::mutex>& lock, uint8_t* buffer) {
    const size_t index = next_;
    const Span& span = spans_[index];
    const uint64_t row = span.row_bytes;
    const Span piece =
        row ? rows_of(span, taken_ / row, kTaskBytes / row + 1) : subspan(span, taken_, kTaskBytes);
    taken_ += piece.nbytes;
    if (taken_ == span.nbytes) {
      ++next_;
      taken_ = 0;
    }
    lock.unlock();
    Sums sums = {};
    if (span.strides.item_bytes) {
      read_strided(read_, span, piece.offset, piece.offset + piece.nbytes, buffer, sums);
    } else {
      read_(piece, sums);
    }
    lock.lock();
    merge(results_[index], sums);
  }

  void read_small_spans(std::unique_lock<std::mutex>& lock, uint8_t* buffer) {
    const size_t begin = next_;
    uint64_t nbytes = 0;
    while (next_ < spans_.size() && (nbytes += spans_[next_].nbytes) <= kTaskBytes) ++next_;
    const size_t end = next_;
    lock.unlock();
    for (size_t i = begin; i < end; ++i) {
      if (i + 4 < end) __builtin_prefetch(spans_[i + 4].data);
      if (spans_[i].strides.item_bytes) {
        read_strided(read_, spans_[i], 0, spans_[i].nbytes, buffer, results_[i]);
      } else {
        read_(spans_[i], results_[i]);
      }
    }
    lock.lock();
  }

  const ReadSpan read_;
  const std::vector<Span>& spans_;
  Sums* const results_;
  std::mutex mutex_;
  size_t next_ = 0;     // the first span that is not wholly handed out
  uint64_t taken_ = 0;  // how much of it is
};

}  // namespace

// No thread outlives the call. A pool would have to be rebuilt after fork and stopped at exit.
void read_spans(ReadSpan read, const std::vector<Span>& spans, Sums* results,
                unsigned max_threads) {
  uint64_t nbytes = 0;
  for (const Span& span : spans) nbytes += span.nbytes;
  const uint64_t wanted = std::min<uint64_t>(max_threads, nbytes / kBytesPerThread);

  const uint64_t each = !spans.empty() && spans[0].strides.item_bytes ? kStridedBufferBytes : 0;
  const std::unique_ptr<uint8_t[]> buffers(new uint8_t[each * std::max<uint64_t>(wanted, 1)]);

  Work work(read, spans, results);
  std::vector<std::thread> helpers;
  helpers.reserve(wanted);
  try {
    while (helpers.size() + 1 < wanted) {
      helpers.emplace_back(&Work::run, &work, buffers.get() + each * (helpers.size() + 1));
    }
  } catch (const std::system_error&) {
    // The process is at its limit of threads. Those that started share the work.
  }
  work.run(buffers.get());
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace ddpwatch::cpu
