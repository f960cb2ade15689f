// What follows WKV-7 in a time mix, for a thread's kWidth channels of one token's head: the norm,
// the bonus and the gate. `sum_over_head` adds up Channels over the threads that share the head.
#pragma once

#include "kernels/rwkv7_block/walk.cuh"

namespace jax_rwkv::rwkv7_block {

template <int kWidth>
struct Output {
  using Values = Channels<kWidth>;
  using Norm = Values[2];  // The scale and the bias, or the sums of their gradients.

  // Or their gradients.
  struct Operands {
    Values y, v, gate;
    float score;
  };

  template <class Sum>
  __device__ Output(const Operands& x, const OutputCall& call, const Norm& norm, Sum sum_over_head)
      : x(x), share(1.0f / call.head_size) {
    const Values centred = x.y - sum_over_head(x.y) * share;
    inverse_deviation = rsqrtf(sum_over_head(centred * centred) * share + call.eps);
    standard = centred * inverse_deviation;
    ungated = standard * norm[0] + norm[1] + x.score * x.v;
  }

  __device__ Values result() const { return ungated * x.gate; }

  template <class Sum>
  __device__ Operands pull_back(const Values& d, const Norm& norm, Norm& sums,
                                Sum sum_over_head) const {
    const Values d_ungated = d * x.gate, d_standard = d_ungated * norm[0];
    const float mean = sum_over_head(d_standard) * share;
    const float along = sum_over_head(d_standard * standard) * share;
    sums[0] += d_ungated * standard, sums[1] += d_ungated;
    return {inverse_deviation * (d_standard - mean - standard * along), d_ungated * x.score,
            d * ungated, sum_over_head(d_ungated * x.v)};
  }

  Operands x;
  Values standard, ungated;
  float share, inverse_deviation;
};

}  // namespace jax_rwkv::rwkv7_block
