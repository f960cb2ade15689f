// One token.
//
// Work:     a block per (row, head, N values).
// Cost:     bound by memory. The state is read once and written once.
// Aliasing: new_state may equal state, since each element has one owner.
#pragma once

#include "kernels/common/slots.cuh"
#include "kernels/matrix_state/launch.cuh"
#include "kernels/matrix_state/state_patch.cuh"

namespace jax_rwkv {

// The token in shared memory, zero-padded to N.
template <int N>
struct Token {
  // S = diag(d) S + k v^T + more(key, value).
  template <class More>
  __device__ void apply(StatePatch<N>& state, More more) const {
    const Quad values = v(state.value_quad());
    state.for_keys([&](int key, Quad& row) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float written = k[key] * values.at[e] + more(key, e);
        row.at[e] = fmaf(decay[key], row.at[e], fmaf(decay_rest[key], row.at[e], written));
      }
    });
  }

  __device__ void set_log_decay(int channel, float w) {
    decay[channel] = w > kWeakLogDecay ? 1.0f : expf(w);
    decay_rest[channel] = w > kWeakLogDecay ? expm1f(w) : 0.0f;
  }

  Vector<N> r, k, v, a, b, u;
  Vector<N> decay, decay_rest;  // In two parts, to keep a weak decay accurate.
};

// A rule's way to its token, if all inputs have one shape.
struct UniformStep {
  using Call = StepCall;

  template <class T, int N>
  __device__ static void load(Token<N>& token, const StepCall& call, int channel) {
    const int64_t index = int64_t{blockIdx.x} * call.head_size + channel;
    const auto get = [&](const auto* tensor) {
      return tensor && channel < call.head_size ? to_float(tensor[index]) : 0.0f;
    };
    const auto activation = [&](const void* tensor) { return get(static_cast<const T*>(tensor)); };
    const Inputs& in = call.inputs;
    const float r = activation(in.r), k = activation(in.k), v = activation(in.v);
    const float a = activation(in.a), b = activation(in.b), u = get(in.u);
    const float w = call.decay_dtype == DType::kFloat32 ? get(static_cast<const float*>(in.w))
                                                        : activation(in.w);
    token.r[channel] = r;
    token.k[channel] = k;
    token.v[channel] = v;
    token.a[channel] = a;
    token.b[channel] = b;
    token.u[channel] = u;
    token.set_log_decay(channel, w);
  }
};

// Calls visit(offset, x) for the thread's elements of a state of the true size. x is a Quad where
// rows are aligned, and a float elsewhere.
template <int N, class Visit>
__device__ inline void for_existing(StatePatch<N>& state, int keys, int values, Visit visit) {
  const int value = N * blockIdx.y + 4 * state.value_quad();
  if (values % 4 == 0) {
    state.for_keys([&](int key, Quad& row) {
      if (key < keys && value < values) visit(key * values + value, row);
    });
  } else {
    state.for_keys([&](int key, Quad& row) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (key < keys && value + e < values) visit(key * values + value + e, row.at[e]);
      }
    });
  }
}

// `Rule::load(token, call, channel)` fills in one of N channels, and `Rule::advance(state, token,
// call)` returns the output for the thread's values.
template <class Rule, class T, int N>
__global__ void __launch_bounds__(2 * N) step_kernel(const typename Rule::Call call) {
  auto& token = *static_cast<Token<N>*>(ptx::dynamic_shared_memory());
  const int keys = call.head_size, values = call.value_size;
  const int64_t slot = slot_of(call.rows, blockIdx.x / call.heads);
  T* y = static_cast<T*>(call.y) + int64_t{blockIdx.x} * values;
  StatePatch<N> state{};
  Quad output{};
  if (slot != kIdle) {
    const int64_t origin = (slot * call.heads + blockIdx.x % call.heads) * keys * values;
    if (!is_reset(call.rows, blockIdx.x)) {
      for_existing(state, keys, values, [&](int offset, auto& x) {
        x = *reinterpret_cast<const std::decay_t<decltype(x)>*>(call.state + origin + offset);
      });
    }
    if (threadIdx.x < N) Rule::template load<T>(token, call, threadIdx.x);
    __syncthreads();

    output = Rule::advance(state, token, call);
    for_existing(state, keys, values, [&](int offset, auto& x) {
      *reinterpret_cast<std::decay_t<decltype(x)>*>(call.new_state + origin + offset) = x;
    });
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int value = N * blockIdx.y + 4 * state.value_quad() + e;
    if (state.leads() && value < values) y[value] = from_float<T>(output.at[e]);
  }
}

template <class Rule>
cudaError_t launch_step(const typename Rule::Call& call, cudaStream_t stream) {
  return with_type(call.dtype, [&](auto t) {
    return with_head_size<64>(call.head_size, [&](auto n) {
      constexpr int N = decltype(n)::value;
      const dim3 grid(call.batch * call.heads, (call.value_size + N - 1) / N);
      return launch(step_kernel<Rule, decltype(t), N>, grid, 2 * N, shared_bytes<Token<N>>(),
                    stream, call);
    });
  });
}

}  // namespace jax_rwkv
