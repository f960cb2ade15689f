// The buffers that every one-token handler ends with.
//
// Plain:  (..., state, reset? for each head) -> (y, state)
// Pooled: (..., pool, reset? for each row, slots) -> (y, pool)
#pragma once

#include "handlers/call.h"
#include "kernels/common/slots.h"

namespace jax_rwkv {

// Fills in work.state, rows, y and new_state.
template <class Work>
void take_step_state(Call& call, Work& work, bool pooled, int64_t batch, int heads,
                     int64_t pool_size, const Expected& state, const Expected& y) {
  work.state = call.operand<float>("state", state);
  const Expected reset{ffi::U8, pooled ? batch : batch * heads, 1};
  work.rows = {pool_size, nullptr, call.operand<uint8_t>("reset", reset.optional()),
               pooled ? heads : 1};
  if (pooled) work.rows.slots = call.operand<int32_t>("slots", {ffi::S32, batch, 4});
  work.y = call.result("y", y);
  work.new_state = call.result<float>("new state", state);
  // XLA's partitioner may drop the alias, and the kernel writes only the slots in use.
  if (pooled && work.new_state != work.state) {
    call.enqueue([&](cudaStream_t stream) {
      return cudaMemcpyAsync(work.new_state, work.state, state.elements * sizeof(float),
                             cudaMemcpyDeviceToDevice, stream);
    });
  }
}

}  // namespace jax_rwkv
