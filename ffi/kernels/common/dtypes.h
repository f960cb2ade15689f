// Element types, as host code and kernels both name them.
#pragma once

#include <cstdint>

namespace jax_rwkv {

enum class DType { kBFloat16, kFloat16, kFloat32 };

// Storage only: kernels compute in float32, through convert.cuh.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

}  // namespace jax_rwkv
