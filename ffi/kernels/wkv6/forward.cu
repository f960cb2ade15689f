#include "kernels/matrix_state/forward.cuh"
#include "kernels/wkv6/sweep.cuh"

namespace jax_rwkv {

cudaError_t Wkv6::chunked_forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_forward<wkv6::Sweep>(call, stream);
}

}  // namespace jax_rwkv
