// One WKV-5 or WKV-6 token.
#include "kernels/matrix_state/step.cuh"
#include "kernels/wkv6/launch.h"

namespace jax_rwkv {
namespace {

struct Wkv6Step : UniformStep {
  template <int N>
  __device__ static Quad advance(StatePatch<N>& state, const Token<N>& token, const Call&) {
    const Quad y = add_scaled(state.read(token.r), state.dot(token.r, token.u, token.k),
                              token.v(state.value_quad()));
    token.apply(state, [](int, int) { return 0.0f; });
    return y;
  }
};

}  // namespace

cudaError_t Wkv6::step(const StepCall& call, cudaStream_t stream) {
  return launch_step<Wkv6Step>(call, stream);
}

}  // namespace jax_rwkv
