// The WKV-7 handlers. jax_rwkv/ops/wkv7/cuda.py is their caller.
//
// Each takes r, w, k, v, a, b and a state first. Leading axes are flattened into the batch.
#include "handlers/call.h"
#include "kernels/wkv7/launch.h"

namespace jax_rwkv {
namespace wkv7 {
namespace {

constexpr size_t kStateOperand = 6;

// The sizes and types that all of a call's buffers follow.
struct Layout {
  // Reads them off r, w and the state, whose shape is [states..., H, N, N or 0].
  explicit Layout(Call& call) {
    const ffi::AnyBuffer r = call.peek(0);
    const auto dimensions = call.peek(kStateOperand).dimensions();
    const size_t rank = dimensions.size();
    if (!call.require(rank >= 3, "state must be [..., H, N, N]; got rank ", rank)) return;
    for (size_t axis = 0; axis + 3 < rank; ++axis) state_rows *= dimensions[axis];
    heads = call.narrow("the number of heads", dimensions[rank - 3]);
    head_size = call.narrow("the head size", dimensions[rank - 2]);
    tensor = {r.element_type(), static_cast<int64_t>(r.element_count())};
    decay = {call.peek(1).element_type(), tensor.elements};
    state = {ffi::F32, state_rows * heads * head_size * head_size};
    dtype = call.dtype("r", tensor.type);
    decay_dtype = call.dtype("w", decay.type);
    call.require(decay.type == tensor.type || decay.type == ffi::F32, "w must be ", tensor.type,
                 " like r, or F32; got ", decay.type);
  }

  Inputs inputs(Call& call) const {
    return {call.operand("r", tensor), call.operand("w", decay),  call.operand("k", tensor),
            call.operand("v", tensor), call.operand("a", tensor), call.operand("b", tensor)};
  }

  int64_t state_rows = 1;
  int heads = 1, head_size = 1;
  DType dtype{}, decay_dtype{};
  Expected tensor{}, decay{}, state{};
};

// The operands that both passes start with, and the buffers that follow from them.
struct SequenceOperands : Layout {
  explicit SequenceOperands(Call& call) : Layout(call) {
    call.require(head_size == 64 || head_size == 128, "the head size must be 64 or 128; got ",
                 head_size);
    const int64_t blocks = call.narrow("batch times heads", state_rows * heads);
    if (!call.ok()) return;
    const int time = call.narrow("the sequence length", tensor.elements / (blocks * head_size));
    const auto count = [&](int tokens) { return blocks * ((time + int64_t{tokens} - 1) / tokens); };
    tensor.elements = decay.elements = blocks * time * head_size;
    six = inputs(call);
    initial_state = call.operand<float>("state", state.optional());
    const auto* flags =
        call.operand<uint32_t>("flags", Expected{ffi::U32, count(kChunkTokens), 4}.optional());
    sequences = {state_rows, time, heads, head_size, dtype, decay_dtype, flags};
    records = {is_float32() ? ffi::F32 : ffi::BF16,
               count(span_tokens(dtype, head_size)) * record_elements(dtype, head_size)};
  }

  bool is_float32() const { return dtype == DType::kFloat32; }

  Inputs six{};
  const float* initial_state = nullptr;
  Sequences sequences{};
  Expected records{};
};

// (r, w, k, v, a, b, state?, flags?) -> (y, final state, records?)
void forward(Call& call) {
  if (!call.require_counts(8, 3)) return;
  const SequenceOperands given(call);
  const ForwardCall work{given.sequences,
                         given.six,
                         given.initial_state,
                         call.result("y", given.tensor),
                         call.result<float>("final state", given.state),
                         call.result("records", given.records.optional())};
  call.enqueue([&](cudaStream_t stream) {
    return (given.is_float32() ? recurrent_forward : chunked_forward)(work, stream);
  });
}

// (r, w, k, v, a, b, state?, flags?, records, dy, d final state?)
//     -> (dr, dw, dk, dv, da, db, d state?, scratch)
void backward(Call& call) {
  if (!call.require_counts(11, 8)) return;
  const SequenceOperands given(call);
  const BackwardCall work{
      given.sequences,
      given.six,
      call.operand("records", given.records),
      call.operand("dy", given.tensor),
      call.operand<float>("d final state", given.state.optional()),
      {call.result("dr", given.tensor), call.result("dw", given.decay),
       call.result("dk", given.tensor), call.result("dv", given.tensor),
       call.result("da", given.tensor), call.result("db", given.tensor)},
      call.result<float>("d state", given.state.optional()),
      call.result<float>("scratch", given.is_float32() ? given.state : given.state.optional())};
  call.enqueue([&](cudaStream_t stream) {
    return (given.is_float32() ? recurrent_backward : chunked_backward)(work, stream);
  });
}

// Plain:  (r, w, k, v, a, b, state, reset? [..., H, 1]) -> (y, state)
// Pooled: (r, w, k, v, a, b, pool, reset? [B], slots) -> (y, pool)
template <bool kPooled>
void one_token(Call& call) {
  if (!call.require_counts(kPooled ? 9 : 8, 2)) return;
  Layout layout(call);
  const int heads = layout.heads, size = layout.head_size;
  call.require(size <= 128, "the head size must be at most 128; got ", size);
  const int64_t batch = kPooled ? call.peek(8).element_count() : layout.state_rows;
  call.narrow("batch times heads", batch * heads);
  if (!call.ok()) return;
  for (Expected* input : {&layout.tensor, &layout.decay}) {
    *input = {input->type, batch * heads * size, static_cast<int>(ffi::ByteWidth(input->type))};
  }
  if (size % 4) layout.state.alignment = sizeof(float);
  const int heads_per_reset = kPooled ? heads : 1;

  StepCall work{
      batch, layout.state_rows, heads, size, layout.dtype, layout.decay_dtype, layout.inputs(call)};
  work.state = call.operand<float>("state", layout.state);
  work.reset = call.operand<uint8_t>(
      "reset", Expected{ffi::U8, batch * heads / heads_per_reset, 1}.optional());
  work.heads_per_reset = heads_per_reset;
  if (kPooled) work.slots = call.operand<int32_t>("slots", {ffi::S32, batch, 4});
  work.y = call.result("y", layout.tensor);
  work.new_state = call.result<float>("new state", layout.state);
  // XLA's partitioner may drop the alias, and the kernel writes only the slots in use.
  if (kPooled && work.new_state != work.state) {
    call.enqueue([&](cudaStream_t stream) {
      return cudaMemcpyAsync(work.new_state, work.state, layout.state.elements * sizeof(float),
                             cudaMemcpyDeviceToDevice, stream);
    });
  }
  call.enqueue([&](cudaStream_t stream) { return step(work, stream); });
}

}  // namespace
}  // namespace wkv7

std::vector<Target> wkv7_targets() {
  return {target<wkv7::forward>("jax_rwkv_wkv7_forward"),
          target<wkv7::backward>("jax_rwkv_wkv7_backward"),
          target<wkv7::one_token<false>>("jax_rwkv_wkv7_step"),
          target<wkv7::one_token<true>>("jax_rwkv_wkv7_step_pooled")};
}

}  // namespace jax_rwkv
