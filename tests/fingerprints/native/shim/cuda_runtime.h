// Stands in for CUDA's header, so that a C++ compiler builds csrc/cuda/launch.cu unchanged.
// A stream only queues its work, and there is no call that waits for one.
#pragma once

#include <cstring>

#include "cuda_device.h"

#define CUDART_VERSION 0

namespace shim {

struct Stream {
  std::vector<std::function<void()>> queue;
  unsigned launches = 0;
  bool capturing = false;
};

inline int multiprocessors = 1;
inline bool context_replaced = false;

}  // namespace shim

using cudaStream_t = shim::Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };

struct cudaLaunchConfig_t {
  dim3 gridDim = dim3(), blockDim = dim3();
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int) {
  shim::context_replaced = true;
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = shim::multiprocessors;
  return cudaSuccess;
}

inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t nbytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
  stream->queue.push_back([=] { memcpy(to, from, nbytes); });
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t nbytes, cudaStream_t stream) {
  stream->queue.push_back([=] { memset(to, value, nbytes); });
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               Arguments... arguments) {
  const unsigned blocks = config->gridDim.x, block_size = config->blockDim.x;
  if (blocks == 0 || blocks > INT32_MAX || block_size > 1024) return cudaErrorInvalidConfiguration;
  config->stream->launches++;
  config->stream->queue.push_back(
      [=] { shim::run_grid(blocks, block_size, [=] { kernel(arguments...); }); });
  return cudaSuccess;
}
