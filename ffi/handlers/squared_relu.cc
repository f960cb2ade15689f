// The handler of the channel mix's products. jax_rwkv/ops/squared_relu/cuda.py is its caller.
#include "handlers/call.h"
#include "kernels/squared_relu/launch.h"

namespace jax_rwkv {
namespace squared_relu {
namespace {

// (x [M, I], matrix [I, O], none) or (x [M, I], matrix [O, I], squares [M, O]) -> y [M, O]
void multiply(Call& call) {
  if (!call.require_counts(3, 1)) return;
  const ffi::DataType type = call.peek(0).element_type();
  ProductCall work{call.dtype("x", type)};
  call.require(work.dtype != DType::kFloat32, "x must have 16 bits");
  const int64_t rows = work.rows = call.size("x's rows", call.peek(0), -2);
  const int64_t inputs = work.inputs = call.size("x's width", call.peek(0), -1);
  const int64_t outputs = work.outputs = call.size("y's width", call.peek_result(0), -1);
  call.require(inputs % 8 == 0 && outputs % 8 == 0, "the widths must be multiples of 8; got ",
               inputs, " and ", outputs);
  work.x = call.operand("x", {type, rows * inputs});
  work.matrix = call.operand("the matrix", {type, inputs * outputs});
  work.squares = call.operand("the squares", Expected{type, rows * outputs}.optional());
  work.y = call.result("y", {type, rows * outputs});
  call.enqueue([&](cudaStream_t stream) { return product(work, stream); });
}

}  // namespace
}  // namespace squared_relu

std::vector<Target> squared_relu_targets() {
  return {target<squared_relu::multiply>("jax_rwkv_squared_relu")};
}

}  // namespace jax_rwkv
