#pragma once
#include "kernels/common/launch.cuh"
namespace jax_rwkv {
template <class Visit>
cudaError_t with_16_bit_type(DType dtype, Visit visit) {
  return dtype == DType::kBFloat16 ? visit(BFloat16{}) : visit(Float16{});
}
}  // namespace jax_rwkv
