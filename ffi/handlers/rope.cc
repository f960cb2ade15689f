// The rope handler. jax_rwkv/ops/rope/cuda.py is its caller.
#include <cmath>

#include "handlers/call.h"
#include "kernels/rope/launch.h"

namespace jax_rwkv {
namespace rope {
namespace {

// (x [..., H, N], positions [..., H, 1]) -> y
void turn(Call& call) {
  if (!call.require_counts(2, 1)) return;
  const ffi::AnyBuffer x = call.peek(0);
  RotationCall work{};
  work.heads = call.size("x's heads", x, -2);
  work.head_size = call.size("x's head size", x, -1);
  const int64_t width = call.narrow("heads times head size", int64_t{work.heads} * work.head_size);
  if (!call.ok()) return;
  const int64_t tokens = work.tokens =
      call.narrow("the number of tokens", x.element_count() / width);
  const int dim = work.rotary_dim = call.attribute<int32_t>("rotary_dim");
  const int most = std::min(work.head_size, kMaxRotaryDim);
  call.require(dim > 0 && dim % 2 == 0 && dim <= most, "rotary_dim must be even, from 2 to ", most,
               "; got ", dim);
  work.interleaved = call.attribute<bool>("interleaved");
  work.dtype = call.dtype("x", x.element_type());
  work.first_frequency = call.attribute<bool>("backwards") ? -M_1_PI : M_1_PI;
  work.frequency_ratio = std::pow(call.attribute<double>("base"), -2.0 / dim);
  const Expected tensor{x.element_type(), tokens * width};
  work.x = call.operand("x", tensor);
  work.positions = call.operand<int32_t>("positions", {ffi::S32, tokens * work.heads, 4});
  work.y = call.result("y", tensor);
  call.enqueue([&](cudaStream_t stream) { return rotate(work, stream); });
}

}  // namespace
}  // namespace rope

std::vector<Target> rope_targets() { return {target<rope::turn>("jax_rwkv_rope")}; }

}  // namespace jax_rwkv
