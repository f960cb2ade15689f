// Draws each row's next token, and counts it. jax_rwkv/generation/_draw.py is the definition.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace jax_rwkv::sampler {

struct DrawCall {
  int rows, size, logits_size, vocabulary;  // The sizes are those of the pools.
  int group_size, groups;
  const int32_t* slots;                    // [rows]. One outside the pools gives token 0.
  const float *group_noise, *token_noise;  // Gumbel's: [rows, groups], [rows, group_size]
  const float* logits;                     // [logits_size, vocabulary]
  float* counts;                           // [size, vocabulary], changed in place.
  const uint8_t* banned;                   // [size, vocabulary]
  const float *temperature, *top_k, *top_p, *presence_penalty, *frequency_penalty, *penalty_decay;
  const uint8_t* official_order;  // These seven are [size].
  int32_t* tokens;                // [rows]
  float* log_probabilities;
  uint8_t* finite;  // Whether all of the row's logits are.
  float* scratch;   // [rows, vocabulary]
};

cudaError_t draw(const DrawCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::sampler
