// A token's gates, WKV-7 step, head norm, bonus and output gate.
//
// Work: a block per (row, head). Its first warp does what is per channel, two channels a lane.
// Cost: bound by the state's bytes at many rows, and by latency at few.
#include "kernels/common/slots.cuh"
#include "kernels/matrix_state/state_patch.cuh"
#include "kernels/rwkv7_decode/input.cuh"

namespace jax_rwkv::rwkv7_decode {
namespace {

constexpr int N = kHeadSize, kOwned = N / 32;
constexpr float kStrongestLogDecay = -0.60653066f, kSmallestSquaredNorm = 1e-24f;

struct Shared {
  Vector<N> r, k, v, a, b, y;
  Vector<N> decay_less_one;  // Which keeps a weak decay accurate.
};

template <class T>
struct Channels {
  using Pair = Packed<T, kOwned>;

  __device__ Channels(const HeadsCall& call, int channel) {
    const auto get = [&](const void* vector) { return load<T, kOwned>(vector, channel); };
    w0 = get(call.w0), a0 = get(call.a0), v0 = get(call.v0), k_k = get(call.k_k);
    k_a = get(call.k_a), r_k = get(call.r_k), scale = get(call.scale), bias = get(call.bias);
  }

  __device__ void prepare(const HeadsCall& call, int64_t index, Shared& token) {
    const auto get = [&](const void* array) { return load<T, kOwned>(array, index); };
    const Pair r = get(call.r), k = get(call.k), v = get(call.v);
    const Pair decay = get(call.decay), rates = get(call.rate);
    const Pair v_first = call.blend ? get(call.v_first) : v,
               blend = call.blend ? get(call.blend) : v;
    gate = get(call.gate);
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) squares += k[i] * k_k[i] * k[i] * k_k[i];
    const float to_unit = rsqrtf(ptx::max_or_nan(warp_sum(squares), kSmallestSquaredNorm));
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int c = kOwned * lane_index() + i;
      const float rate = sigmoid(a0[i] + rates[i]), direction = k[i] * k_k[i] * to_unit;
      token.r[c] = r[i];
      token.k[c] = k[i] * (1.0f + (rate - 1.0f) * k_a[i]);
      token.v[c] = v[i] + (v_first[i] - v[i]) * sigmoid(v0[i] + blend[i]);
      token.a[c] = -direction;
      token.b[c] = direction * rate;
      token.decay_less_one[c] = expm1f(kStrongestLogDecay * sigmoid(w0[i] + decay[i]));
    }
  }

  __device__ Packed<float, kOwned> output(const Shared& token, float epsilon) const {
    const int first = kOwned * lane_index();
    const auto sum_of = [&](auto term) { return warp_sum(term(0) + term(1)); };
    const float score =
        sum_of([&](int i) { return token.r[first + i] * token.k[first + i] * r_k[i]; });
    const float mean = sum_of([&](int i) { return token.y[first + i]; }) / N;
    const auto centred = [&](int i) { return token.y[first + i] - mean; };
    const float factor =
        rsqrtf(sum_of([&](int i) { return centred(i) * centred(i); }) / N + epsilon);
    return Packed<float, kOwned>::of([&](int i) {
      return (centred(i) * factor * scale[i] + bias[i] + score * token.v[first + i]) * gate[i];
    });
  }

  Pair w0, a0, v0, k_k, k_a, r_k, scale, bias, gate;
};

template <class T>
__global__ void __launch_bounds__(2 * N) heads_kernel(const HeadsCall call) {
  Shared& token = *static_cast<Shared*>(ptx::dynamic_shared_memory());
  const int heads = call.width / N, row = blockIdx.x / heads, head = blockIdx.x % heads;
  const int channel = head * N + kOwned * lane_index();
  const int64_t start = int64_t{row} * call.width, slot = slot_of(call.slots, row);
  const bool leads = warp_index() == 0;
  ptx::release_next_kernel();

  float* matrix = slot == kIdle ? nullptr : call.state + (slot * heads + head) * N * N;
  StatePatch<N> state;
  state.load(is_reset(call.slots, row) ? nullptr : matrix);
  Channels<T> own(call, channel);
  if (leads) prefetch_factors(call.output, channel);
  ptx::wait_for_previous_kernel();

  if (leads) own.prepare(call, start + channel, token);
  __syncthreads();
  const Quad read = state.read(token.a);
  state.update(token.decay_less_one, [](float& s, float change, int) { s = fmaf(change, s, s); });
  state.write(token.b, read);
  state.write(token.k, token.v(state.value_quad()));
  const Quad y = state.read(token.r);
  if (state.leads()) token.y.quads[state.value_quad()] = y;
  if (matrix) state.store(matrix);
  __syncthreads();

  if (!leads) return;
  const auto output = own.output(token, call.epsilon);
  RowTerms terms{};
  put<T, kOwned>(call.output, start, channel, terms, [&](int i) { return output[i]; });
  if (!call.output.ry) return;
  terms = warp_sum(terms);
  if (lane_index() == 0) call.output.terms[row * kMaxParts + head] = terms;
}

}  // namespace

cudaError_t heads(const HeadsCall& call, cudaStream_t stream) {
  return with_16_bit_type(call.dtype, [&](auto t) {
    return launch_in_chain(heads_kernel<decltype(t)>, call.rows * call.width / N, 2 * N,
                           sizeof(Shared), stream, call);
  });
}

}  // namespace jax_rwkv::rwkv7_decode
