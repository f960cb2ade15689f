// The shape of a batch of sequences, and how it is cut into chunks.
#pragma once

#include <cstdint>

#include "kernels/common/dtypes.h"

namespace jax_rwkv {

constexpr int kChunkTokens = 16;

// Tensors are [batch, time, heads, head_size].
struct Sequences {
  int64_t batch;
  int time, heads, head_size;
  DType dtype, decay_dtype;
  // [batch, heads, chunks], or null. Bit i: token i is padding. Bit 16 + i: reset before token i.
  const uint32_t* flags;
};

}  // namespace jax_rwkv
