// Calls of the kernels whose state is a matrix for each head: WKV-5 to 7 and the delta rule.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"
#include "kernels/common/flags.h"
#include "kernels/common/slots.h"

namespace jax_rwkv {

// The forward pass leaves the backward pass a record for each head and span of tokens, in bfloat16
// for 16-bit inputs and in float32 otherwise. It starts with the state on entry.
constexpr int span_tokens(DType dtype, int head_size) {
  return dtype == DType::kFloat32 ? kChunkTokens : head_size == 64 ? 64 : 32;
}

// Tensors are [batch, time, heads, head_size]. The head size is 32, 64 or 128.
struct Sequences {
  int64_t batch;
  int time, heads, head_size;
  DType dtype, decay_dtype;
  const uint32_t* flags;  // [batch, heads, chunks], or null.
  int group = 1;          // How many heads share their r and k, which only the delta rule heeds.
  void* seams = nullptr;  // Scratch, if the rule guesses them: [batch, heads, seams, words].
};

// See seams.cuh.
constexpr int most_seams(int time, int head_size) { return time / (4 * head_size); }
constexpr int seam_words(int head_size) { return 2 * head_size + head_size / 16; }

struct Inputs {
  const void *r, *w, *k, *v;
  const void *a, *b;    // WKV-7.
  const float* u;       // WKV-5 and WKV-6: [batch, heads, head_size].
  bool constant_decay;  // WKV-5: w is like u.
  // The delta rule, whose r is its q. Its w is null unless each channel has a decay of its own.
  const void* gates;  // See delta_rule/launch.h.
  float scale;
  bool normalize;
  // WKV-7 with RWKV-7's gates, whose r, w, k and v are the projections, and u the parameters.
  const void *rate, *v_first, *blend;  // The last two are null in the first block.
};

struct Gradients {
  void *r, *w, *k, *v, *a, *b;
  // WKV-5 and WKV-6: [batch, heads, partials, 2, head_size]. Summed over partials, of which there
  // are at least two, these are the gradients of u and of a constant w.
  float* sums;
  int partials;
  void* gates;
};

// States are [batch, heads, key, value].
struct ForwardCall {
  Sequences sequences;
  Inputs inputs;
  const float* state;  // Null for the empty state. May equal final_state.
  void* y;
  float* final_state;
  void* records;  // Null for inference.
};

struct BackwardCall {
  Sequences sequences;
  Inputs inputs;
  const void* records;
  const void* dy;
  const float* d_final_state;  // Null for zeros.
  Gradients gradients;
  float* d_state;  // Null if it is not wanted.
  float* scratch;  // A state's worth for float32 inputs; otherwise unused.
};

// Inputs are [batch, heads, head_size], with any head size up to 128. v and y have value_size.
struct StepCall {
  int64_t batch;
  int heads, head_size, value_size;
  DType dtype, decay_dtype;
  Inputs inputs;
  const float* state;  // [pool_size, heads, key, value]. May equal new_state.
  StateSlots rows;
  void* y;
  float* new_state;
};

}  // namespace jax_rwkv
