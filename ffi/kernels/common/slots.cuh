// StateSlots, as a kernel reads it.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/slots.h"

namespace jax_rwkv {

constexpr int64_t kIdle = -1;

__device__ inline int64_t slot_of(const StateSlots& rows, int row) {
  const int64_t slot = rows.slots ? rows.slots[row] : row;
  return slot >= 0 && slot < rows.pool_size ? slot : kIdle;
}

// `head` counts through all rows.
__device__ inline bool is_reset(const StateSlots& rows, int head) {
  return rows.reset && rows.reset[head / rows.heads_per_reset];
}

}  // namespace jax_rwkv
