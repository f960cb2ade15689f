// The handlers of a training step's kernels outside the blocks. Their callers are the cuda.py of
// jax_rwkv/ops/embedding, cross_entropy and adamw.
#include "handlers/call.h"
#include "kernels/adamw/launch.h"
#include "kernels/cross_entropy/launch.h"
#include "kernels/embedding/launch.h"

namespace jax_rwkv {
namespace embedding {
namespace {

// rows [tokens, C], order [tokens], starts [V], ends [V] -> sums [V, C]
void sum(Call& call) {
  if (!call.require_counts(4, 1)) return;
  const ffi::AnyBuffer rows = call.peek(0);
  const int64_t tokens = call.size("the tokens", rows, -2);
  SumCall work{call.dtype("rows", rows.element_type()), call.size("V", call.peek(2), -1),
               call.size("C", rows, -1)};
  work.rows = call.operand("rows", {rows.element_type(), tokens * work.width});
  work.order = call.operand<int32_t>("order", {ffi::S32, tokens, 4});
  work.starts = call.operand<int32_t>("starts", {ffi::S32, work.entries, 4});
  work.ends = call.operand<int32_t>("ends", {ffi::S32, work.entries, 4});
  work.sums = call.result<float>("sums", {ffi::F32, int64_t{work.entries} * work.width});
  call.enqueue([&](cudaStream_t stream) { return sum_rows(work, stream); });
}

}  // namespace
}  // namespace embedding

namespace cross_entropy {
namespace {

// logits [..., V], targets, shares, penalties [...] -> losses [...], slopes [..., V] or empty
void of_logits(Call& call) {
  if (!call.require_counts(4, 2)) return;
  const ffi::DataType type = call.peek_result(1).element_type();
  call.require(type != ffi::F16, "slopes must be BF16 or F32; got F16");
  LogitsCall work{call.dtype("slopes", type), call.narrow("the rows", call.peek(1).element_count()),
                  call.size("V", call.peek(0), -1)};
  const int64_t size = int64_t{work.rows} * work.vocabulary;
  work.logits = call.operand<float>("logits", {ffi::F32, size});
  work.targets = call.operand<int32_t>("targets", {ffi::S32, work.rows, 4});
  work.shares = call.operand<float>("shares", {ffi::F32, work.rows, 4});
  work.penalties = call.operand<float>("penalties", {ffi::F32, work.rows, 4});
  work.losses = call.result<float>("losses", {ffi::F32, work.rows, 4});
  work.slopes = call.result("slopes", Expected{type, size}.optional());
  call.enqueue([&](cudaStream_t stream) { return losses_and_slopes(work, stream); });
}

}  // namespace
}  // namespace cross_entropy

namespace adamw {
namespace {

int count_of(Call& call) {
  const int count = call.attribute<int32_t>("count");
  call.require(count >= 1 && count <= kMaxArrays, "count must be from 1 to ", kMaxArrays, "; got ",
               count);
  return count;
}

Gradients gradients_of(Call& call, int count) {
  const ffi::DataType type = call.peek_next().element_type();
  Gradients gradients{call.dtype("gradients", type)};
  while (gradients.count < count) {
    const int64_t size = call.peek_next().element_count();
    gradients.add(call.operand("a gradient", {type, size}), size);
  }
  call.narrow("the blocks", gradients.blocks());
  return gradients;
}

// *gradients -> sums [blocks]
void squares(Call& call) {
  const int count = count_of(call);
  if (!call.require_counts(count, 1)) return;
  const Gradients gradients = gradients_of(call, count);
  float* sums = call.result<float>("sums", {ffi::F32, gradients.blocks(), 4});
  call.enqueue([&](cudaStream_t stream) { return sum_squares(gradients, sums, stream); });
}

// step [5], *gradients, *firsts, *seconds, *values, maybe *rests -> all from *firsts on, in place
void step(Call& call) {
  const int count = count_of(call);
  const bool has_rest = call.attribute<bool>("has_rest");
  const int results = (3 + has_rest) * count;
  if (!call.require_counts(1 + count + results, results)) return;
  const auto number = [&](const char* name) { return call.attribute<double>(name); };
  const double first_decay = number("first_decay"), second_decay = number("second_decay");
  UpdateCall work{};
  work.settings = {float(first_decay),
                   float(1 - first_decay),
                   float(second_decay),
                   float(1 - second_decay),
                   float(number("epsilon")),
                   float(number("weight_decay")),
                   float(number("rate_multiplier"))};
  work.step = call.operand<Step>("step", {ffi::F32, sizeof(Step) / sizeof(float), 4});
  work.gradients = gradients_of(call, count);

  const auto in_place = [&](const char* name, ffi::DataType type, auto& arrays) {
    using Element = std::remove_pointer_t<std::decay_t<decltype(arrays[0])>>;
    for (int i = 0; i < count; ++i) {
      const Expected expected{type, work.gradients.sizes[i]};
      const void* before = call.operand(name, expected);
      arrays[i] = call.result<Element>(name, expected);
      call.require(before == arrays[i], name, " must be updated in place");
    }
  };
  in_place("a first moment", ffi::F32, work.firsts);
  in_place("a second moment", ffi::F32, work.seconds);
  const ffi::DataType type = call.peek_next().element_type();
  work.dtype = call.dtype("values", type);
  in_place("a value", type, work.values);
  if (has_rest) {
    const bool has_bits = type == ffi::BF16 && call.peek_next().element_type() == ffi::S16;
    work.rest = has_bits ? Rest::kLowBits : Rest::kRemainder;
    in_place("a rest", has_bits ? ffi::S16 : ffi::F32, work.rests);
  }
  call.require(has_rest == (type != ffi::F32), "16-bit values, and only those, need a rest");
  call.require(work.gradients.dtype == DType::kFloat32 || work.gradients.dtype == work.dtype,
               "gradients must be F32, or of the values' type");
  call.enqueue([&](cudaStream_t stream) { return update(work, stream); });
}

}  // namespace
}  // namespace adamw

std::vector<Target> training_targets() {
  return {target<embedding::sum>("jax_rwkv_embedding_gradient"),
          target<cross_entropy::of_logits>("jax_rwkv_cross_entropy"),
          target<adamw::squares>("jax_rwkv_sum_squares"), target<adamw::step>("jax_rwkv_adamw")};
}

}  // namespace jax_rwkv
