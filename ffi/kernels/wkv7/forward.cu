#include "kernels/matrix_state/forward.cuh"
#include "kernels/wkv7/sweep.cuh"

namespace jax_rwkv {

cudaError_t Wkv7::chunked_forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_forward<wkv7::Sweep>(call, stream);
}

}  // namespace jax_rwkv
