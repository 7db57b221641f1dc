#include <algorithm>

#include "kernel.cuh"
#include "launch.h"
#include "rows.cuh"
#include "sample.cuh"
#include "strided.cuh"

namespace ddpwatch::cuda {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA ") + toolkit_version() + " could not " + action +
                           ": " + cudaGetErrorString(status));
}

// cudaSetDevice() would replace a context of the caller's, such as a green one, with the primary
// context, whose default stream is another.
// Returns the device that was current.
int select_device(int device) {
  int current;
  check(cudaGetDevice(&current), "select the device");
  if (current != device) check(cudaSetDevice(device), "select the device");
  return current;
}

// A replay of the graph would write to buffers that have long since been put to another use.
bool is_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "query the stream");
  return capture != cudaStreamCaptureStatusNone;
}

// The stream runs this only after the copy of the results has completed.
__global__ void signal_kernel(volatile uint8_t* flag) {
  __threadfence_system();
  *flag = 1;
}

cudaLaunchConfig_t configure(uint32_t blocks, uint32_t threads, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = stream;
  return config;
}

}  // namespace

void launch(const std::vector<Span>& spans, int device, void* stream_handle, uint8_t* pinned,
            uint8_t* scratch) {
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  select_device(device);

  if (is_captured(stream)) {
    throw std::runtime_error("tensors cannot be fingerprinted while a CUDA graph is captured");
  }

  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device),
        "query the device");
  void* flag;
  check(cudaHostGetDevicePointer(&flag, pinned, 0), "map the pinned buffer");

  const Layout layout(spans.size());
  const size_t task_bytes = layout.results - layout.tasks;
  const size_t result_bytes = layout.end - layout.results;
  const Grid grid = plan(spans, multiprocessors, reinterpret_cast<Task*>(pinned + layout.tasks));
  const auto* tasks = reinterpret_cast<const Task*>(scratch + layout.tasks);
  auto* results = reinterpret_cast<Sums*>(scratch + layout.results);

  check(cudaMemcpyAsync(scratch + layout.tasks, pinned + layout.tasks, task_bytes,
                        cudaMemcpyHostToDevice, stream),
        "copy the plan");
  check(cudaMemsetAsync(results, 0, result_bytes, stream), "clear the results");
  if (grid.blocks > 0) {
    const cudaLaunchConfig_t config = configure(grid.blocks, kThreads, stream);
    const auto kernel = spans[0].row_bytes            ? rows_kernel
                        : spans[0].strides.item_bytes ? strided_kernel
                                                      : fingerprint_kernel;
    check(cudaLaunchKernelEx(&config, kernel, tasks, uint32_t(spans.size()), grid.chunk_bytes,
                             results),
          "launch the kernel");
  }
  check(cudaMemcpyAsync(pinned + layout.results, results, result_bytes, cudaMemcpyDeviceToHost,
                        stream),
        "copy the results");
  const cudaLaunchConfig_t config = configure(1, 1, stream);
  check(cudaLaunchKernelEx(&config, signal_kernel, static_cast<uint8_t*>(flag)), "set the flag");
}

bool launch_samples(const std::vector<SampleTask>& tasks, int device, void* stream_handle,
                    uint64_t* row) {
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  struct Restore {
    int previous, selected;
    ~Restore() {
      if (previous != selected) cudaSetDevice(previous);
    }
  } const restore = {select_device(device), device};
  if (is_captured(stream)) return false;

  void* mapped;
  check(cudaHostGetDevicePointer(&mapped, row, 0), "map the pinned buffer");
  for (size_t first = 0; first < tasks.size(); first += SampleTasks::kCapacity) {
    const size_t count = std::min<size_t>(tasks.size() - first, SampleTasks::kCapacity);
    SampleTasks all = {};
    std::copy_n(tasks.begin() + first, count, all.tasks);
    const cudaLaunchConfig_t config = configure(uint32_t(count), kWarpSize, stream);
    check(cudaLaunchKernelEx(&config, sample_kernel, all, static_cast<uint64_t*>(mapped)),
          "launch the sampling kernel");
  }
  return true;
}

std::string toolkit_version() {
  return std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
}

}  // namespace ddpwatch::cuda
