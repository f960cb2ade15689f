#include "kernels/delta_rule/sweep.cuh"
#include "kernels/matrix_state/forward.cuh"

namespace jax_rwkv {

cudaError_t DeltaRule::forward(const ForwardCall& call, cudaStream_t stream) {
  return launch_forward<delta_rule::Sweep, 64>(call, stream);
}

}  // namespace jax_rwkv
