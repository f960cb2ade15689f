// The WKV-7 kernels, as host code sees them. jax_rwkv/ops/wkv7/reference.py defines the result.
#pragma once

#include "kernels/matrix_state/call.h"

namespace jax_rwkv {

// WKV-7 after RWKV-7's gates, which also give the two factors of the bonus.
struct GatedForwardCall : ForwardCall {
  void* bonus_v;
  float* score;  // [batch, time, heads]
};

// Its inputs have the bonus's v for v.
struct GatedBackwardCall {
  struct Gradients {
    void *r, *w, *k, *v, *rate, *v_first, *blend;
    float* sums;  // The parameters': [batch, heads, partials, parameters, head_size].
    int partials;
  };

  Sequences sequences;
  Inputs inputs;
  const void* records;
  const void* dy;
  const void* d_bonus_v;
  const float* d_score;
  const void* d_v_first;       // From the later blocks, or null. The first block adds it to v's.
  const float* d_final_state;  // Null for zeros.
  Gradients gradients;
  float* d_state;  // Null if it is not wanted.
};

struct Wkv7 {
  // A record is the state, then a^T S for each token of the span.
  static constexpr int record_elements(DType dtype, int head_size) {
    return (head_size + span_tokens(dtype, head_size)) * head_size;
  }

  // For bfloat16 and float16, on tensor cores.
  static cudaError_t chunked_forward(const ForwardCall& call, cudaStream_t stream);
  static cudaError_t chunked_backward(const BackwardCall& call, cudaStream_t stream);

  // The same with RWKV-7's gates, for bfloat16. ops/rwkv7_block/gated_wkv7.py defines the result.
  static constexpr int kGatedHeadSize = 64, kGateParameters = 6;
  static cudaError_t gated_forward(const GatedForwardCall& call, cudaStream_t stream);
  static cudaError_t gated_backward(const GatedBackwardCall& call, cudaStream_t stream);

  // For float32.
  static cudaError_t recurrent_forward(const ForwardCall& call, cudaStream_t stream);
  static cudaError_t recurrent_backward(const BackwardCall& call, cudaStream_t stream);

  static cudaError_t step(const StepCall& call, cudaStream_t stream);
};

}  // namespace jax_rwkv
