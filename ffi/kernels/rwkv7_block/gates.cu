// From a time mix's projections to WKV-7's inputs, and the score of the bonus.
//
// Work: see walk.cuh. The backward pass starts over from the operands.
// Cost: bound by memory. Each array is read or written once.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

using Values = HeadWalk::Values;

constexpr float kStrongestLogDecay = -0.6065306597126334f, kSmallestSquaredNorm = 1e-24f;

struct Parameters {
  __device__ static Parameters load(const HeadWalk& walk, const GateCall& call) {
    Values p[6];
    walk.load_parameters(call.parameters, p);
    return {p[0], p[1], p[2], p[3], p[4], p[5]};
  }

  Values w0, a0, v0, k_k, k_a, r_k;
};

template <class T>
struct Token {
  __device__ Token(const HeadWalk& walk, const GateCall& call, const Parameters& p, int64_t at) {
    const GateActivations& in = call.in;
    r = walk.load<T>(in.r, at), k = walk.load<T>(in.k, at), v = walk.load<T>(in.v, at);
    decay = walk.load<T>(in.decay, at), rate = walk.load<T>(in.rate, at);
    // The first block has no other values to blend in.
    v_first = walk.load<T>(in.v_first ? in.v_first : in.v, at);
    blend = walk.load<T>(in.v_first ? in.blend : in.v, at);
    strongest = !call.mask || walk.of_head(call.mask, at) ? kStrongestLogDecay : 0.0f;

    decay = sigmoid(p.w0 + decay), rate = sigmoid(p.a0 + rate);
    blend = in.v_first ? sigmoid(p.v0 + blend) : Values(0.0f);
    boost = 1.0f + (rate - 1.0f) * p.k_a;
    const Values key = k * p.k_k;
    const float squared_norm = walk.sum_over_head(key * key);
    is_tiny = squared_norm < kSmallestSquaredNorm;
    inverse_norm = rsqrtf(is_tiny ? kSmallestSquaredNorm : squared_norm);
    direction = key * inverse_norm;
  }

  Values r, k, v, v_first, decay, rate, blend, boost, direction;
  float strongest, inverse_norm;
  bool is_tiny;
};

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    gates_forward_kernel(const GateCall call, const GateResults out) {
  const HeadWalk walk(call.extent, call.head_size);
  const Parameters p = Parameters::load(walk, call);
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Token<T> x(walk, call, p, at);
    const Values k = x.k * x.boost;
    walk.store<float>(out.log_decay, at, x.strongest * x.decay);
    walk.store<T>(out.k, at, k);
    walk.store<T>(out.v, at, x.v + (x.v_first - x.v) * x.blend);
    walk.store<T>(out.a, at, -1.0f * x.direction);
    walk.store<T>(out.b, at, x.direction * x.rate);
    walk.store_of_head(out.score, at, walk.sum_over_head(x.r * k * p.r_k));
  }
}

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads, 4)
    gates_backward_kernel(const GateCall call, const GateCotangents cotangents,
                          const GateActivations out, PartialSums parameters) {
  const HeadWalk walk(call.extent, call.head_size);
  const Parameters p = Parameters::load(walk, call);
  Values sums[6] = {};
  auto& [d_w0, d_a0, d_v0, d_k_k, d_k_a, d_r_k] = sums;
  const auto slope = [](const Values& sigmoid) { return sigmoid * (1.0f - sigmoid); };
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Values dw = walk.load<float>(cotangents.log_decay, at);
    const Values dr = walk.load<T>(cotangents.r, at), dk = walk.load<T>(cotangents.k, at);
    const Values dv = Values(walk.load<T>(cotangents.v, at)) + walk.load<T>(cotangents.bonus_v, at);
    const Values da = walk.load<T>(cotangents.a, at), db = walk.load<T>(cotangents.b, at);
    const float d_score = walk.of_head(cotangents.score, at);
    const Token<T> x(walk, call, p, at);

    const Values d_boosted = dk + d_score * x.r * p.r_k, d_direction = db * x.rate - da;
    const float along = walk.sum_over_head(d_direction * x.direction);
    const Values d_key = x.inverse_norm * (d_direction - x.direction * (x.is_tiny ? 0.0f : along));
    const Values d_decay = dw * x.strongest * slope(x.decay);
    const Values d_rate = (db * x.direction + d_boosted * x.k * p.k_a) * slope(x.rate);
    walk.store<T>(out.r, at, dr + d_score * x.k * x.boost * p.r_k);
    walk.store<T>(out.k, at, d_boosted * x.boost + d_key * p.k_k);
    walk.store<T>(out.v, at, dv * (1.0f - x.blend));
    walk.store<T>(out.decay, at, d_decay);
    walk.store<T>(out.rate, at, d_rate);
    if (out.v_first) {
      const Values d_blend = dv * (x.v_first - x.v) * slope(x.blend);
      walk.store<T>(out.v_first, at, dv * x.blend);
      walk.store<T>(out.blend, at, d_blend);
      d_v0 += d_blend;
    }
    d_w0 += d_decay, d_a0 += d_rate, d_k_k += d_key * x.k;
    d_k_a += d_boosted * x.k * (x.rate - 1.0f);
    d_r_k += d_score * x.r * x.k * x.boost;
  }
  walk.store_sums(parameters, sums);
}

}  // namespace

cudaError_t gates_forward(const GateCall& call, const GateResults& results, cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    return HeadWalk::start(gates_forward_kernel<decltype(t)>, call.extent, stream, call, results);
  });
}

cudaError_t gates_backward(const GateCall& call, const GateCotangents& cotangents,
                           const GateActivations& gradients, PartialSums parameters,
                           cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    return HeadWalk::start(gates_backward_kernel<decltype(t)>, call.extent, stream, call,
                           cotangents, gradients, parameters);
  });
}

}  // namespace jax_rwkv::rwkv7_block
