// The delta rule's kernels, as host code sees them. jax_rwkv/ops/delta_rule/reference.py defines
// the result. Sequences in float32 go through WKV-7's kernels.
#pragma once

#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

constexpr float kNormEpsilon = 1e-6f;

// The gates are beta, [batch, heads]. w is [batch, heads, decays].
struct DeltaStepCall : StepCall {
  int decays;
  DType beta_dtype;
};

struct DeltaRule {
  // A record is the state, then for each chunk its errors in two parts and what `prepare` found.
  static constexpr int record_elements(int head_size) {
    constexpr int kPreparedElements = 1280;
    const int chunks = span_tokens(DType::kBFloat16, head_size) / kChunkTokens;
    return head_size * head_size + chunks * (2 * kChunkTokens * head_size + kPreparedElements);
  }

  // The gates are beta, float32 [batch, time, heads]. So is w, unless a decay_dtype of float32 says
  // that each channel has its own. The gradients of r and k are each head's own.
  static cudaError_t forward(const ForwardCall& call, cudaStream_t stream);
  static cudaError_t backward(const BackwardCall& call, cudaStream_t stream);

  static cudaError_t step(const DeltaStepCall& call, cudaStream_t stream);
};

}  // namespace jax_rwkv
