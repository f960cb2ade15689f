// From a time mix's projections to WKV-7's inputs, and the score of the bonus.
//
// Work: see walk.cuh. The backward pass starts over from the operands.
// Cost: bound by memory. Each array is read or written once.
#include "kernels/rwkv7_block/gates.cuh"

namespace jax_rwkv::rwkv7_block {
namespace {

using Values = HeadWalk::Values;
using HeadGates = Gates<HeadWalk::kWidth>;

template <class T>
struct Token {
  // The first block has no other values to blend in. It loads v in their place, without a branch.
  __device__ Token(const HeadWalk& walk, const GateCall& call, const HeadGates::Parameters& p,
                   int64_t at)
      : v(walk.load<T>(call.in.v, at)),
        blend(walk.load<T>(call.in.v_first ? call.in.v_first : call.in.v, at),
              walk.load<T>(call.in.v_first ? call.in.blend : call.in.v, at), p[kV0]),
        gates({walk.load<T>(call.in.r, at), walk.load<T>(call.in.k, at),
               walk.load<T>(call.in.decay, at), walk.load<T>(call.in.rate, at)},
              p, !call.mask || walk.of_head(call.mask, at),
              [&](const Values& x) { return walk.sum_over_head(x); }) {
    if (!call.in.v_first) blend.share = 0.0f;
  }

  Values v;
  Blend<HeadWalk::kWidth> blend;
  HeadGates gates;
};

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads)
    gates_forward_kernel(const GateCall call, const GateResults out) {
  const HeadWalk walk(call.extent, call.head_size);
  HeadGates::Parameters p;
  walk.load_parameters(call.parameters, p);
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const Token<T> x(walk, call, p, at);
    walk.store<float>(out.log_decay, at, x.gates.log_decay());
    walk.store<T>(out.k, at, x.gates.key());
    walk.store<T>(out.v, at, x.blend.of(x.v));
    walk.store<T>(out.a, at, x.gates.a());
    walk.store<T>(out.b, at, x.gates.b());
    walk.store_of_head(out.score, at, walk.sum_over_head(x.gates.score_terms(p)));
  }
}

template <class T>
__global__ void __launch_bounds__(HeadWalk::kThreads, 4)
    gates_backward_kernel(const GateCall call, const GateCotangents cotangents,
                          const GateActivations out, PartialSums parameters) {
  const HeadWalk walk(call.extent, call.head_size);
  HeadGates::Parameters p, sums = {};
  walk.load_parameters(call.parameters, p);
#pragma unroll 1
  for (int64_t at = walk.token(walk.begin); at < walk.token(walk.end); ++at) {
    const HeadGates::Cotangents given{
        walk.load<T>(cotangents.r, at), walk.load<float>(cotangents.log_decay, at),
        walk.load<T>(cotangents.k, at), walk.load<T>(cotangents.a, at),
        walk.load<T>(cotangents.b, at), walk.of_head(cotangents.score, at)};
    const Values dv = Values(walk.load<T>(cotangents.v, at)) + walk.load<T>(cotangents.bonus_v, at);
    const Token<T> x(walk, call, p, at);

    const auto d =
        x.gates.pull_back(given, p, sums, [&](const Values& y) { return walk.sum_over_head(y); });
    const auto d_values = x.blend.pull_back(dv, x.blend.of(x.v), sums[kV0]);
    walk.store<T>(out.r, at, d.r);
    walk.store<T>(out.k, at, d.k);
    walk.store<T>(out.v, at, d_values.v);
    walk.store<T>(out.decay, at, d.decay);
    walk.store<T>(out.rate, at, d.rate);
    if (out.v_first) {
      walk.store<T>(out.v_first, at, d_values.v_first);
      walk.store<T>(out.blend, at, d_values.blend);
    }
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
