// Runs a kernel outside Python, so that sanitizers and emulators can watch it.
//
//   driver KERNEL [MULTIPROCESSORS [BLOCK_LIMIT]] < spans > records
//
// The kernel "samples" gives the CPU's and the GPU's token of each span, in place of a record.
//
// Each span on standard input is a Header and then its bytes.
#include <sys/mman.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "cpu/threads.h"
#ifdef EMULATE_CUDA
#include "cuda/launch.cu"
#endif

using namespace ddpwatch;

struct Header {
  uint64_t nbytes, offset, format;
  uint64_t misalignment;
  uint64_t leading_zeros;  // bytes that precede those on standard input
  uint64_t row_bytes, pitch;
  uint64_t reach;  // bytes on standard input; with strides, they need not be `nbytes`
  Strides strides;
};

// The data ends where its allocation does, so that AddressSanitizer sees any read past it.
static Span receive(const Header& header) {
  const uint64_t nbytes = header.leading_zeros + header.nbytes;
  void* memory = nullptr;
  if (header.leading_zeros) {
    memory = mmap(nullptr, header.misalignment + nbytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  } else if (posix_memalign(&memory, 64, header.misalignment + header.reach)) {
    abort();
  }
  uint8_t* data = static_cast<uint8_t*>(memory) + header.misalignment;
  if (fread(data + header.leading_zeros, 1, header.reach, stdin) != header.reach) abort();
  return {data,
          nbytes,
          header.offset,
          Format(header.format & ~kChecksumRequest),
          (header.format & kChecksumRequest) != 0,
          header.row_bytes,
          header.pitch,
          header.strides};
}

#ifdef EMULATE_CUDA
static void emulate(const std::vector<Span>& spans, Sums* results) {
  const cuda::Layout layout(spans.size());
  std::vector<uint8_t> pinned(layout.end, 0xAB), scratch(layout.end, 0xCD);
  pinned[0] = 0;
  shim::Stream stream;
  cuda::launch(spans, 0, &stream, pinned.data(), scratch.data());
  assert(!shim::context_replaced && "the device was already the current one");
  assert(stream.launches <= 2 && "one launch reads every span, and one sets the flag");
  for (const auto& work : stream.queue) {
    assert(!pinned[0] && "the flag is set last");
    work();
  }
  assert(pinned[0]);
  memcpy(results, pinned.data() + layout.results, layout.end - layout.results);
}

static void emulate_samples(const std::vector<Span>& spans, Sums* results) {
  std::vector<SampleTask> tasks;
  for (const Span& span : spans) {
    const uint8_t runs = tasks.size() % 2 ? 32 : 4;
    tasks.push_back({span.data, span.nbytes, span.format, uint16_t(tasks.size()), runs, kDevice});
  }
  std::vector<uint64_t> row(tasks.size());
  shim::Stream stream;
  stream.capturing = true;
  assert(!cuda::launch_samples(tasks, 0, &stream, row.data()) && stream.queue.empty());
  stream.capturing = false;
  assert(cuda::launch_samples(tasks, 0, &stream, row.data()) && !shim::context_replaced);
  for (const auto& work : stream.queue) work();
  for (const SampleTask& task : tasks) {
    results[task.column].mixed = token_of(task, sample_sums(task, 0, 1));
    results[task.column].moment = row[task.column];
  }
}
#endif

int main(int argc, char** argv) {
  assert(argc > 1);
  const std::string name = argv[1];
  std::vector<Span> spans;
  for (Header header; fread(&header, sizeof(header), 1, stdin);) spans.push_back(receive(header));
  std::vector<Sums> results(spans.size());

  for (const cpu::Kernel& kernel : cpu::kernels()) {
    if (name == kernel.name) cpu::read_spans(kernel.read, spans, results.data(), 3);
  }
#ifdef EMULATE_CUDA
  if (argc > 2) shim::multiprocessors = atoi(argv[2]);
  if (argc > 3) shim::block_limit = atoi(argv[3]);
  if (name == "cuda") emulate(spans, results.data());
  if (name == "samples") emulate_samples(spans, results.data());
#endif
  fwrite(results.data(), sizeof(Sums), results.size(), stdout);
}
