// Starting a kernel, and choosing its instantiation from run-time types and sizes.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "kernels/common/dtypes.h"

namespace jax_rwkv {

// What a block may use on sm_86, sm_89 and sm_120, the supported cards with the least.
constexpr int kPortableSharedBytes = 99 * 1024;

struct Device {
  int multiprocessors, shared_bytes_per_block, shared_bytes_per_multiprocessor;

  // How many blocks fit the whole device at once, as far as shared memory decides.
  int64_t resident_blocks(int shared_bytes) const {
    constexpr int kReservedPerBlock = 1024;
    if (shared_bytes > shared_bytes_per_block) return 0;
    return multiprocessors * (shared_bytes_per_multiprocessor / (shared_bytes + kReservedPerBlock));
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
  return status;
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), int64_t blocks, int threads, int shared_bytes,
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
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// A block of 2 N threads for each (row, head) of `call.sequences`.
template <int N, int kSharedBytes, class Call>
cudaError_t launch_per_head(void (*kernel)(Call), const Call& call, cudaStream_t stream) {
  static_assert(kSharedBytes <= kPortableSharedBytes);
  return launch(kernel, call.sequences.batch * call.sequences.heads, 2 * N, kSharedBytes, stream,
                call);
}

// Calls visit(T{}) for the element type T.
template <class Visit>
cudaError_t with_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

// Calls visit(T{}, W{}) for 16-bit activations T and log decays W, which are T or float.
template <class Visit>
cudaError_t with_half_types(DType dtype, DType decay_dtype, Visit visit) {
  const auto with_decay = [&](auto t) {
    return decay_dtype == DType::kFloat32 ? visit(t, float{}) : visit(t, t);
  };
  return dtype == DType::kBFloat16 ? with_decay(BFloat16{}) : with_decay(Float16{});
}

// Calls visit with 64 or 128, as a constant: the smaller that holds `head_size`.
template <class Visit>
cudaError_t with_head_size(int head_size, Visit visit) {
  return head_size <= 64 ? visit(std::integral_constant<int, 64>{})
                         : visit(std::integral_constant<int, 128>{});
}

}  // namespace jax_rwkv
