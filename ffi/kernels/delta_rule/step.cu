// One token of the delta rule.
#include "kernels/delta_rule/launch.h"
#include "kernels/matrix_state/step.cuh"

namespace jax_rwkv {
namespace {

struct DeltaStep {
  using Call = DeltaStepCall;

  // Every channel of b gets beta.
  template <class T, int N>
  __device__ static void load(Token<N>& token, const Call& call, int channel) {
    const auto get = [](const void* tensor, DType dtype, int64_t index, bool exists) {
      if (!exists) return 0.0f;
      return dtype == DType::kFloat32 ? static_cast<const float*>(tensor)[index]
                                      : to_float(static_cast<const T*>(tensor)[index]);
    };
    const Inputs& in = call.inputs;
    const int64_t head = blockIdx.x;
    const int64_t key = head * call.head_size + channel;
    const int value = N * blockIdx.y + channel;
    const bool is_key = channel < call.head_size;
    const float q = get(in.r, call.dtype, key, is_key), k = get(in.k, call.dtype, key, is_key);
    const float v = get(in.v, call.dtype, head * call.value_size + value, value < call.value_size);
    const float beta = get(in.gates, call.beta_dtype, head, true);
    const float w =
        get(in.w, call.decay_dtype, call.decays > 1 ? head * call.decays + channel : head, is_key);
    token.r[channel] = q;
    token.k[channel] = k;
    token.v[channel] = v;
    token.b[channel] = beta;
    token.set_log_decay(channel, w);
  }

  template <int N>
  __device__ static Quad advance(StatePatch<N>& state, const Token<N>& token, const Call& call) {
    const auto norm = [&](const Vector<N>& x) {
      const auto ones = [](int) { return Quad{{1.0f, 1.0f, 1.0f, 1.0f}}; };
      return call.inputs.normalize ? rsqrtf(state.dot(x, x, ones) + kNormEpsilon) : 1.0f;
    };
    const float q_norm = call.inputs.scale * norm(token.r), k_norm = norm(token.k);
    state.for_keys([&](int key, Quad& row) {
      for (float& x : row.at) x = fmaf(token.decay[key], x, token.decay_rest[key] * x);
    });
    const Quad error = add_scaled(token.v(state.value_quad()), -k_norm, state.read(token.k));
    state.write(token.k, add_scaled({}, token.b[0] * k_norm, error));
    return add_scaled({}, q_norm, state.read(token.r));
  }
};

}  // namespace

cudaError_t DeltaRule::step(const DeltaStepCall& call, cudaStream_t stream) {
  return launch_step<DeltaStep>(call, stream);
}

}  // namespace jax_rwkv
