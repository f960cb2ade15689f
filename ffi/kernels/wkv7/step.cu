// One token.
//
// Work:     a block per (row, head).
// Cost:     bound by memory. The state is read once and written once.
// Aliasing: new_state may equal state, since each element has one owner.
#include "kernels/common/launch.cuh"
#include "kernels/common/state_patch.cuh"
#include "kernels/wkv7/launch.h"

namespace jax_rwkv::wkv7 {
namespace {

// The token, zero-padded to N. The decay is split in two, to keep a weak one accurate.
template <int N>
struct Token {
  Quad r[N / 4], k[N / 4], v[N / 4], a[N / 4], b[N / 4], decay[N / 4], decay_rest[N / 4];
};

template <class T, int N>
__device__ inline void load_token(Token<N>& token, const StepCall& call) {
  const int channel = threadIdx.x;
  if (channel >= N) return;
  const bool exists = channel < call.head_size;
  const int64_t index = int64_t{blockIdx.x} * call.head_size + (exists ? channel : 0);
  const auto get = [&](const void* tensor) {
    return to_float(static_cast<const T*>(tensor)[index]);
  };
  const auto set = [&](Quad* vector, float x) {
    vector[channel / 4].at[channel % 4] = exists ? x : 0.0f;
  };
  const Inputs& in = call.inputs;
  const float r = get(in.r), k = get(in.k), v = get(in.v), a = get(in.a), b = get(in.b);
  const float w =
      call.decay_dtype == DType::kFloat32 ? static_cast<const float*>(in.w)[index] : get(in.w);
  set(token.r, r);
  set(token.k, k);
  set(token.v, v);
  set(token.a, a);
  set(token.b, b);
  set(token.decay, w > kWeakLogDecay ? 1.0f : expf(w));
  set(token.decay_rest, w > kWeakLogDecay ? expm1f(w) : 0.0f);
}

// Calls visit(offset, x) for the thread's elements of a state of the true head size. x is a Quad
// where rows are aligned, and a float elsewhere.
template <int N, class Visit>
__device__ inline void for_existing(StatePatch<N>& state, int head_size, Visit visit) {
  const int value = 4 * state.value_quad();
  if (head_size % 4 == 0) {
    state.for_keys([&](int key, Quad& values) {
      if (key < head_size && value < head_size) visit(key * head_size + value, values);
    });
  } else {
    state.for_keys([&](int key, Quad& values) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (key < head_size && value + e < head_size)
          visit(key * head_size + value + e, values.at[e]);
      }
    });
  }
}

template <class T, int N>
__global__ void __launch_bounds__(2 * N) step_kernel(const StepCall call) {
  auto& token = *static_cast<Token<N>*>(ptx::dynamic_shared_memory());
  const int size = call.head_size, row = blockIdx.x / call.heads, head = blockIdx.x % call.heads;
  const int64_t slot = call.slots ? call.slots[row] : row;
  T* y = static_cast<T*>(call.y) + int64_t{blockIdx.x} * size;
  if (slot < 0 || slot >= call.pool_size) {
    if (static_cast<int>(threadIdx.x) < size) y[threadIdx.x] = from_float<T>(0.0f);
    return;
  }
  const int64_t origin = (slot * call.heads + head) * size * size;

  StatePatch<N> state{};
  if (!call.reset || !call.reset[blockIdx.x / call.heads_per_reset]) {
    for_existing(state, size, [&](int offset, auto& x) {
      x = *reinterpret_cast<const std::decay_t<decltype(x)>*>(call.state + origin + offset);
    });
  }
  load_token<T>(token, call);
  __syncthreads();

  const auto vector = [](const Quad* quads) { return [=](int i) { return quads[i]; }; };
  const Quad u = state.read(vector(token.a)), v = token.v[state.value_quad()];
  state.for_keys([&](int key, Quad& values) {
    const auto of_key = [&](const Quad* quads) { return quads[key / 4].at[key % 4]; };
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float written = of_key(token.b) * u.at[e] + of_key(token.k) * v.at[e];
      float& s = values.at[e];
      s = fmaf(of_key(token.decay), s, fmaf(of_key(token.decay_rest), s, written));
    }
  });
  for_existing(state, size, [&](int offset, auto& x) {
    *reinterpret_cast<std::decay_t<decltype(x)>*>(call.new_state + origin + offset) = x;
  });
  const Quad output = state.read(vector(token.r));
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const int value = 4 * state.value_quad() + e;
    if (state.leads() && value < size) y[value] = from_float<T>(output.at[e]);
  }
}

}  // namespace

cudaError_t step(const StepCall& call, cudaStream_t stream) {
  return with_type(call.dtype, [&](auto t) {
    return with_head_size(call.head_size, [&](auto n) {
      constexpr int N = decltype(n)::value;
      return launch(step_kernel<decltype(t), N>, dim3(call.batch * call.heads), 2 * N,
                    sizeof(Token<N>), stream, call);
    });
  });
}

}  // namespace jax_rwkv::wkv7
