// The norm of each head, the bonus and the gate; see output.cuh.
//
// Work: see walk.cuh. The backward pass starts over from the operands.
// Cost: bound by memory. Each array is read or written once.
#include "kernels/rwkv7_block/output.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

using Token = Output<HeadWalk::kWidth>;

template <class T>
__device__ inline Token::Operands load(const HeadWalk& walk, const OutputActivations& in,
                                       int64_t at) {
  return {walk.load<T>(in.y, at), walk.load<T>(in.v, at), walk.load<T>(in.gate, at),
          walk.of_head(in.score, at)};
}

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    output_forward_kernel(const OutputCall call, void* out) {
  const HeadWalk walk(call.extent, call.head_size);
  const auto sum = [&](const Token::Values& x) { return walk.sum_over_head(x); };
  Token::Norm norm;
  walk.load_parameters(call.parameters, norm);
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    walk.store<T>(out, at, Token(load<T>(walk, call.in, at), call, norm, sum).result());
  }
}

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    output_backward_kernel(const OutputCall call, const void* cotangent,
                           const OutputActivations out, PartialSums parameters) {
  const HeadWalk walk(call.extent, call.head_size);
  const auto sum = [&](const Token::Values& x) { return walk.sum_over_head(x); };
  Token::Norm norm, sums = {};
  walk.load_parameters(call.parameters, norm);
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Token::Values d_out = walk.load<T>(cotangent, at);
    const Token::Operands d =
        Token(load<T>(walk, call.in, at), call, norm, sum).pull_back(d_out, norm, sums, sum);
    walk.store<T>(out.y, at, d.y);
    walk.store<T>(out.v, at, d.v);
    walk.store<T>(out.gate, at, d.gate);
    walk.store_of_head(out.score, at, d.score);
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
