// One WKV-7 token.
#include "kernels/matrix_state/step.cuh"
#include "kernels/wkv7/launch.h"

namespace jax_rwkv {
namespace {

struct Wkv7Step : UniformStep {
  template <int N>
  __device__ static Quad advance(StatePatch<N>& state, const Token<N>& token, const Call&) {
    const Quad u = state.read(token.a);
    token.apply(state, [&](int key, int value) { return token.b[key] * u.at[value]; });
    return state.read(token.r);
  }
};

}  // namespace

cudaError_t Wkv7::step(const StepCall& call, cudaStream_t stream) {
  return launch_step<Wkv7Step>(call, stream);
}

}  // namespace jax_rwkv
