// The CUDA kernel's host side. It owns no memory and no stream, so it has nothing to free at exit.
#pragma once

#include <string>
#include <vector>

#include "../sample.h"
#include "plan.h"

namespace ddpwatch::cuda {

// Where things lie in both buffers of a launch: a flag, the tasks, the results.
struct Layout {
  explicit Layout(size_t spans)
      : results(tasks + spans * sizeof(Task)), end(results + spans * sizeof(Sums)) {}

  static constexpr size_t tasks = 64;
  const size_t results, end;
};

// Queues the read on `stream` without waiting for it, and makes `device` the current one.
// `pinned` is page-locked host memory whose first byte is 0; that byte is set once the results
// are in it. `scratch` is device memory. Throws std::runtime_error if CUDA refuses.
// Either every span has rows, or none. The same goes for strides.
void launch(const std::vector<Span>& spans, int device, void* stream, uint8_t* pinned,
            uint8_t* scratch);

// Queues the tasks on `stream` without waiting for them, and leaves the current device as it was.
// `row` is page-locked host memory. While the stream is captured, it queues nothing and is false.
bool launch_samples(const std::vector<SampleTask>& tasks, int device, void* stream, uint64_t* row);

std::string toolkit_version();

}  // namespace ddpwatch::cuda
