// The part of CUDA's runtime and device language that the kernels use, for the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __grid_constant__
#define __host__
#define __launch_bounds__(...)

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout
};
enum cudaLaunchAttributeID {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
};
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

// What a lane brings to an instruction of its warp, and what it takes away.
struct Lane {
  uint32_t in[6], out[4];
  float* sums;
  void* address;
};
using WarpInstruction = void (*)(Lane* lanes);

void* shared_memory();
// Waits for all 32 lanes, runs the instruction once, and returns this lane's `out`.
const uint32_t* with_warp(WarpInstruction instruction, const Lane& lane);
// Lets the cluster's other warps run until the instruction gives a true `out`.
void wait_until(WarpInstruction holds, const Lane& lane);
void sync_block();
void sync_group(int barrier, int threads);
void sync_cluster();
int block_in_cluster();
ptrdiff_t distance_to_block(int block);

// The same place in the shared memory of a block of the cluster.
template <class T>
T* in_block(int block, T* own) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(own) + distance_to_block(block));
}

void start_copy(void* shared, const void* global_or_null);
void commit_copies();
void finish_copies(int pending_groups);
int device_attribute(cudaDeviceAttr attribute);
cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using std::max;
using std::min;
inline int __clz(uint32_t x) { return x ? __builtin_clz(x) : 32; }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline float __uint_as_float(uint32_t x) { return emulator::bit_cast<float>(x); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return result;
}
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = std::sin(M_PI * x);
  *cosine = std::cos(M_PI * x);
}
template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcs(const T* address) {
  return *address;
}
template <class T>
void __stcs(T* address, T value) {
  *address = value;
}

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() {
  emulator::with_warp([](emulator::Lane*) {}, {});
}

template <class T>
T __shfl_sync(unsigned, T value, uint32_t source) {
  const auto gather = [](emulator::Lane* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i].out[0] = lanes[lanes[i].in[1] % 32].in[0];
  };
  return emulator::bit_cast<T>(
      *emulator::with_warp(gather, {{emulator::bit_cast<uint32_t>(value), source}}));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, uint32_t flipped) {
  return __shfl_sync(mask, value, threadIdx.x ^ flipped);
}

inline bool __any_sync(unsigned, bool holds) {
  const auto vote = [](emulator::Lane* lanes) {
    const bool any = std::any_of(lanes, lanes + 32, [](auto& lane) { return lane.in[0]; });
    for (int i = 0; i < 32; ++i) lanes[i].out[0] = any;
  };
  return *emulator::with_warp(vote, {{holds}});
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = emulator::device_attribute(attribute);
  return cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMallocHost(T** pointer, size_t) {
  *pointer = new T;
  return cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               Arguments... arguments) {
  return emulator::run(*config, [&] { kernel(arguments...); });
}
