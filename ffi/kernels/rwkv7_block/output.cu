// What follows WKV-7 in a time mix: the norm of each head, the bonus and the gate.
//
// Work: see walk.cuh. The backward pass starts over from the operands.
// Cost: bound by memory. Each array is read or written once.
#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

using Values = HeadWalk::Values;

template <class T>
struct Token {
  __device__ Token(const HeadWalk& walk, const OutputCall& call, int64_t at) {
    const Values y = walk.load<T>(call.in.y, at);
    v = walk.load<T>(call.in.v, at), gate = walk.load<T>(call.in.gate, at);
    score = walk.of_head(call.in.score, at);
    const float share = 1.0f / call.head_size;
    const Values centred = y - walk.sum_over_head(y) * share;
    inverse_deviation = rsqrtf(walk.sum_over_head(centred * centred) * share + call.eps);
    standard = centred * inverse_deviation;
  }

  Values standard, v, gate;
  float score, inverse_deviation;
};

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    output_forward_kernel(const OutputCall call, void* out) {
  const HeadWalk walk(call.extent, call.head_size);
  Values norm[2];
  walk.load_parameters(call.parameters, norm);
  const auto& [scale, bias] = norm;
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Token<T> x(walk, call, at);
    walk.store<T>(out, at, (x.standard * scale + bias + x.score * x.v) * x.gate);
  }
}

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    output_backward_kernel(const OutputCall call, const void* cotangent,
                           const OutputActivations out, PartialSums parameters) {
  const HeadWalk walk(call.extent, call.head_size);
  Values norm[2];
  walk.load_parameters(call.parameters, norm);
  const auto& [scale, bias] = norm;
  const float share = 1.0f / call.head_size;
  Values sums[2] = {};
  auto& [d_scale, d_bias] = sums;
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Values d_out = walk.load<T>(cotangent, at);
    const Token<T> x(walk, call, at);
    const Values d_sum = d_out * x.gate, d_standard = d_sum * scale;
    const float mean = walk.sum_over_head(d_standard) * share;
    const float along = walk.sum_over_head(d_standard * x.standard) * share;
    walk.store<T>(out.y, at, x.inverse_deviation * (d_standard - mean - x.standard * along));
    walk.store<T>(out.v, at, d_sum * x.score);
    walk.store<T>(out.gate, at, d_out * (x.standard * scale + bias + x.score * x.v));
    walk.store_of_head(out.score, at, walk.sum_over_head(d_sum * x.v));
    d_scale += d_sum * x.standard, d_bias += d_sum;
  }
  walk.store_sums(parameters, sums);
}

}  // namespace

cudaError_t output_forward(const OutputCall& call, void* result, cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    return HeadWalk::start(output_forward_kernel<decltype(t)>, call.extent, stream, call, result);
  });
}

cudaError_t output_backward(const OutputCall& call, const void* cotangent,
                            const OutputActivations& gradients, PartialSums parameters,
                            cudaStream_t stream) {
  return with_type(call.extent.dtype, [&](auto t) {
    return HeadWalk::start(output_backward_kernel<decltype(t)>, call.extent, stream, call,
                           cotangent, gradients, parameters);
  });
}

}  // namespace jax_rwkv::rwkv7_block
