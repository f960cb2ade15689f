// The handlers of generation's kernels outside the model. Their callers are
// jax_rwkv/ops/copies/cuda.py and jax_rwkv/generation/_draw_rows.py.
#include "handlers/call.h"
#include "kernels/copies/launch.h"
#include "kernels/sampler/launch.h"

namespace jax_rwkv {
namespace copies {
namespace {

int words_in_a_row(Call& call, ffi::AnyBuffer x, int rows) {
  const int64_t bytes = x.size_bytes() / rows;
  call.require(bytes % 4 == 0, "a row must be whole 32-bit words; got ", bytes, " bytes");
  return call.narrow("a row's words", bytes / 4);
}

// x [rows, ...] -> *rows
void split(Call& call) {
  const int count = call.attribute<int32_t>("count");
  call.require(count >= 1, "count must be at least 1; got ", count);
  if (!call.require_counts(1, count)) return;
  const ffi::AnyBuffer x = call.peek(0);
  const int64_t size = x.element_count() / count;
  UnstackCall work{0, words_in_a_row(call, x, count)};
  const auto* stacked = call.operand<uint32_t>("x", {x.element_type(), count * size, 4});
  for (int first = 0; first < count && call.ok(); first += kMaxRows) {
    work.count = std::min(count - first, kMaxRows);
    work.stacked = stacked + int64_t{first} * work.words;
    for (int i = 0; i < work.count; ++i) {
      work.rows[i] = call.result<uint32_t>("a row", {x.element_type(), size, 4});
    }
    call.enqueue([&](cudaStream_t stream) { return unstack(work, stream); });
  }
}

// slots [B], sources [B], *pools [size, ...] -> *pools, in place
void within_pools(Call& call) {
  const int count = call.attribute<int32_t>("count"), size = call.attribute<int32_t>("size");
  call.require(count >= 1 && size >= 1, "count and size must be at least 1");
  if (!call.require_counts(2 + count, count)) return;
  SlotsCall work{0, call.size("B", call.peek(0), -1), size};
  work.slots = call.operand<int32_t>("slots", {ffi::S32, work.copies, 4});
  work.sources = call.operand<int32_t>("sources", {ffi::S32, work.copies, 4});
  for (int first = 0; first < count && call.ok(); first += kMaxPools) {
    work.count = std::min(count - first, kMaxPools);
    for (int i = 0; i < work.count; ++i) {
      const ffi::AnyBuffer pool = call.peek_next();
      const Expected expected{pool.element_type(), int64_t(pool.element_count()) / size * size, 4};
      work.words[i] = words_in_a_row(call, pool, size);
      const void* before = call.operand("a pool", expected);
      work.pools[i] = call.result<uint32_t>("a pool", expected);
      call.require(before == work.pools[i], "a pool must be updated in place");
    }
    call.enqueue([&](cudaStream_t stream) { return copy_slots(work, stream); });
  }
}

}  // namespace
}  // namespace copies

namespace sampler {
namespace {

// The operands and results are in the order of `DrawCall`, and the counts are the last result.
void draw_rows(Call& call) {
  if (!call.require_counts(13, 5)) return;
  DrawCall work{call.size("the rows", call.peek(0), -1),    call.size("counts", call.peek(4), -2),
                call.size("logits", call.peek(3), -2),      call.size("V", call.peek(3), -1),
                call.size("token_noise", call.peek(2), -1), call.size("groups", call.peek(1), -1)};
  const int64_t rows = work.rows, length = work.vocabulary;
  call.require(work.logits_size >= work.size, "logits must have a row for each of counts");
  call.require(work.groups == (length - 1) / work.group_size + 1, "the groups must cover V");
  const Expected counts{ffi::F32, work.size * length};
  work.slots = call.operand<int32_t>("slots", {ffi::S32, rows, 4});
  work.group_noise = call.operand<float>("group_noise", {ffi::F32, rows * work.groups, 4});
  work.token_noise = call.operand<float>("token_noise", {ffi::F32, rows * work.group_size, 4});
  work.logits = call.operand<float>("logits", {ffi::F32, work.logits_size * length});
  const void* before = call.operand("counts", counts);
  work.banned = call.operand<uint8_t>("banned", {ffi::PRED, work.size * length, 4});
  for (const float** rule : {&work.temperature, &work.top_k, &work.top_p, &work.presence_penalty,
                             &work.frequency_penalty, &work.penalty_decay}) {
    *rule = call.operand<float>("a rule", {ffi::F32, work.size, 4});
  }
  work.official_order = call.operand<uint8_t>("official_order", {ffi::PRED, work.size, 1});
  work.tokens = call.result<int32_t>("tokens", {ffi::S32, rows, 4});
  work.log_probabilities = call.result<float>("log_probabilities", {ffi::F32, rows, 4});
  work.finite = call.result<uint8_t>("finite", {ffi::PRED, rows, 1});
  work.scratch = call.result<float>("scratch", {ffi::F32, rows * length});
  work.counts = call.result<float>("counts", counts);
  call.require(before == work.counts, "counts must be updated in place");
  call.enqueue([&](cudaStream_t stream) { return draw(work, stream); });
}

}  // namespace
}  // namespace sampler

std::vector<Target> generation_targets() {
  return {target<copies::split>("jax_rwkv_unstack"),
          target<copies::within_pools>("jax_rwkv_copy_slots"),
          target<sampler::draw_rows>("jax_rwkv_draw")};
}

}  // namespace jax_rwkv
