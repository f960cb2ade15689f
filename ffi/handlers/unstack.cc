// The unstack handler. jax_rwkv/ops/unstack/cuda.py is its caller.
#include "handlers/call.h"
#include "kernels/unstack/launch.h"

namespace jax_rwkv {
namespace unstack {
namespace {

// x [rows, size] -> *rows
void split(Call& call) {
  const int count = call.attribute<int32_t>("rows");
  call.require(count >= 1, "rows must be at least 1; got ", count);
  if (!call.require_counts(1, count)) return;
  const ffi::AnyBuffer x = call.peek(0);
  const int64_t size = call.size("x's size", x, -1),
                bytes = size * ffi::ByteWidth(x.element_type());
  call.require(bytes % 4 == 0, "a row must be whole 32-bit words; got ", bytes, " bytes");
  UnstackCall work{0, call.narrow("a row's words", bytes / 4)};
  const auto* stacked = call.operand<uint32_t>("x", {x.element_type(), count * size, 4});
  for (int first = 0; first < count && call.ok(); first += kMaxRows) {
    work.count = std::min(count - first, kMaxRows);
    work.stacked = stacked + int64_t{first} * work.words;
    for (int i = 0; i < work.count; ++i) {
      work.rows[i] = call.result<uint32_t>("a row", {x.element_type(), size, 4});
    }
    call.enqueue([&](cudaStream_t stream) { return copy_rows(work, stream); });
  }
}

}  // namespace
}  // namespace unstack

std::vector<Target> unstack_targets() { return {target<unstack::split>("jax_rwkv_unstack")}; }

}  // namespace jax_rwkv
