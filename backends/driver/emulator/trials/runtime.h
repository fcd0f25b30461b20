// As much of CUDA's runtime as the trial programs use. Work runs when it is queued or captured, and takes no time.
//
// CUDA's built-in functions share their names with C's, so they and the trials are put in the namespace `trial`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "../machine.h"

namespace trial {

#include "builtins.h"

extern char shared[] asm("dynamic_shared_mem");

using cudaError_t = int;
using cudaStream_t = void*;
using cudaEvent_t = void*;
using cudaGraph_t = void*;
using cudaGraphExec_t = void*;

enum {
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDeviceToHost,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaStreamCaptureModeRelaxed,
};

struct dim3 : emulator::Index {
  dim3(unsigned x, unsigned y = 1, unsigned z = 1) : Index{x, y, z} {}
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 grid, cube;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  int attribute_count;
};

inline std::vector<emulator::Bytes> allocations;
inline const char* last_fault;
inline unsigned launches;

template <class T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
  *address = static_cast<T*>(memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xa5, bytes));
  allocations.emplace_back(reinterpret_cast<std::byte*>(*address), bytes);
  return 0;
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), 0; }
inline cudaError_t cudaMemset(void* to, int value, size_t bytes) { return memset(to, value, bytes), 0; }
inline const char* cudaGetErrorString(cudaError_t) { return last_fault; }

template <class... Parameter, class... Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameter...), Argument... arguments) {
  static void (*called)(Parameter...);
  static std::tuple<Parameter...> parameters;
  called = kernel;
  parameters = {arguments...};
  const emulator::Entry entry = {
      "", [] { std::apply(called, parameters); }, nullptr, EMULATED_CAPABILITY, __ehdr_start, _end};
  const bool starts_early = config->attributes->val.programmaticStreamSerializationAllowed;
  const emulator::Launch launch = {entry, config->grid, config->cube.x, unsigned(config->shared_bytes),
                                   {},    starts_early};
  last_fault = emulator::run(launch, allocations, __builtin_parity(launches++));
  return last_fault != nullptr;
}

constexpr auto succeed = [](auto...) { return cudaError_t(0); };
constexpr auto cudaFree = succeed, cudaGetLastError = succeed, cudaDeviceSynchronize = succeed,
               cudaFuncSetAttribute = succeed, cudaEventCreate = succeed, cudaEventRecord = succeed,
               cudaEventSynchronize = succeed, cudaEventElapsedTime = succeed, cudaStreamCreate = succeed,
               cudaStreamBeginCapture = succeed, cudaStreamEndCapture = succeed, cudaGraphInstantiate = succeed,
               cudaGraphLaunch = succeed;

}  // namespace trial
