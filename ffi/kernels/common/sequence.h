// The shape of a batch of sequences, and how it is cut into chunks.
#pragma once

#include <cstdint>

#include "kernels/common/dtypes.h"

namespace jax_rwkv {

constexpr int kChunkTokens = 16;

// The forward pass saves a state at the start of each span.
constexpr int span_tokens(DType dtype, int head_size) {
  return dtype == DType::kFloat32 ? kChunkTokens : 4096 / head_size;
}

// Tensors are [batch, time, heads, head_size].
struct Sequences {
  int64_t batch;
  int time, heads, head_size;
  DType dtype, decay_dtype;
  // [batch, heads, chunks], or null. Bit i: token i is padding. Bit 16 + i: reset before token i.
  const uint32_t* flags;
};

}  // namespace jax_rwkv
