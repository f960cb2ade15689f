// Which state each row of a one-token call works on.
#pragma once

#include <cstdint>

namespace jax_rwkv {

struct StateSlots {
  int64_t pool_size;
  const int32_t* slots;  // Null: row i uses state i. A slot outside the pool marks an idle row.
  const uint8_t* reset;  // Null, or one for each `heads_per_reset` consecutive heads.
  int heads_per_reset;
};

}  // namespace jax_rwkv
