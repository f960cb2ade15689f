// Starting a kernel, and choosing its instantiation from run-time types and sizes.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "kernels/common/dtypes.h"

namespace jax_rwkv {

// What a block may use on sm_86, sm_89 and sm_120, the supported cards with the least.
constexpr int kPortableSharedBytes = 99 * 1024;

struct Device {
  int multiprocessors, shared_bytes_per_block, shared_bytes_per_multiprocessor, generation;

  // Whether it runs the kernels of the files named *_sm90a.cu.
  bool is_hopper() const { return generation == 9; }

  // How many blocks run at once, for a kernel that takes as many registers as a thread can have.
  int resident_blocks(int threads, int shared_bytes) const {
    constexpr int kReservedBytes = 1024, kThreadsAtFullRegisters = 256;
    if (shared_bytes > shared_bytes_per_block) return 0;
    return multiprocessors *
           std::min(shared_bytes_per_multiprocessor / (shared_bytes + kReservedBytes),
                    kThreadsAtFullRegisters / threads);
  }
};

inline cudaError_t query(Device& result) {
  int device;
  cudaError_t status = cudaGetDevice(&device);
  const auto read = [&](int& value, cudaDeviceAttr attribute) {
    if (!status) status = cudaDeviceGetAttribute(&value, attribute, device);
  };
  read(result.multiprocessors, cudaDevAttrMultiProcessorCount);
  read(result.shared_bytes_per_block, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  read(result.shared_bytes_per_multiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  read(result.generation, cudaDevAttrComputeCapabilityMajor);
  return status;
}

// With kEarly, the kernel may start while the one before it runs, which hides the gap between
// them. It must call ptx::wait_for_previous_kernel before it touches that one's results.
// kCluster consecutive blocks run at once, and can reach each other's shared memory.
template <bool kEarly = false, int kCluster = 1, class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), dim3 grid, int threads, int shared_bytes,
                   cudaStream_t stream, Arguments... arguments) {
  constexpr int kDefaultSharedBytes = 48 * 1024;
  if (shared_bytes > kDefaultSharedBytes) {
    // Always the device's limit, so that launches from several host threads cannot disagree.
    Device device;
    if (const cudaError_t status = query(device)) return status;
    if (const cudaError_t status = cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes_per_block)) {
      return status;
    }
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute attributes[2] = {};
  config.attrs = attributes;
  if constexpr (kCluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {kCluster, 1, 1};
  }
  if constexpr (kEarly) {
    cudaFuncAttributes built;
    if (const cudaError_t status = cudaFuncGetAttributes(&built, kernel)) return status;
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs].val.programmaticStreamSerializationAllowed = 1;
    config.numAttrs += built.ptxVersion >= 90;  // Older code has no instruction to wait with.
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class Shared>
constexpr int shared_bytes() {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  return sizeof(Shared);
}

// Calls visit(T{}) for the element type T.
template <class Visit>
cudaError_t with_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

template <class Visit>
cudaError_t with_16_bit_type(DType dtype, Visit visit) {
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

}  // namespace jax_rwkv
