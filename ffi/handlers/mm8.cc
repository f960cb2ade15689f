// The mm8 handler. jax_rwkv/ops/mm8/cuda.py is its caller.
#include "handlers/call.h"
#include "kernels/mm8/launch.h"

namespace jax_rwkv {
namespace mm8 {
namespace {

// (x, values, mx, rx, my, ry) -> (y, scaled, terms, partial sums?); the last three are scratch.
void multiply(Call& call) {
  if (!call.require_counts(6, 4)) return;
  const ffi::DataType type = call.peek(0).element_type();
  const ffi::DataType out_type = call.peek_result(0).element_type();
  ProductCall work{};
  const int64_t rows = work.rows = call.size("x's rows", call.peek(0), -2);
  const int64_t inputs = work.inputs = call.size("values' rows", call.peek(1), -2);
  const int64_t outputs = work.outputs = call.size("values' columns", call.peek(1), -1);
  if (!call.require(rows <= kMaxRows, "x must have at most ", kMaxRows, " rows; got ", rows))
    return;
  work.dtype = call.dtype("x", type);
  work.out_dtype = call.dtype("y", out_type);
  work.padded_inputs = (inputs + 7) / 8 * 8;
  work.padded_outputs = (outputs + 7) / 8 * 8;
  work.parts = parts_of(work.dtype);
  work.chunks = (inputs + kChunkInputs - 1) / kChunkInputs;

  work.x = call.operand("x", {type, rows * inputs});
  work.values = call.operand<uint8_t>("values", {ffi::U8, inputs * outputs});
  work.mx = call.operand<float>("mx", {ffi::F32, outputs});
  work.rx = call.operand<float>("rx", {ffi::F32, outputs});
  work.my = call.operand<float>("my", {ffi::F32, inputs});
  work.ry = call.operand<float>("ry", {ffi::F32, inputs});
  work.y = call.result("y", {out_type, rows * outputs});
  work.scaled =
      call.result<BFloat16>("scaled", {ffi::BF16, work.parts * rows * work.padded_inputs});
  work.terms = call.result<RowTerms>("terms", {ffi::F32, 4 * rows * work.chunks});

  const int64_t per_split = work.parts * rows * work.padded_outputs;
  work.max_splits = std::max<int64_t>(call.peek_result(3).element_count() / per_split, 1);
  const Expected sums{ffi::F32, work.max_splits * per_split};
  const bool needs_sums = work.parts > 1 || outputs % 2;
  work.partial_sums = call.result<float>("partial sums", needs_sums ? sums : sums.optional());
  call.enqueue([&](cudaStream_t stream) { return product(work, stream); });
}

}  // namespace
}  // namespace mm8

std::vector<Target> mm8_targets() { return {target<mm8::multiply>("jax_rwkv_mm8")}; }

}  // namespace jax_rwkv
