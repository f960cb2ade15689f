// The handlers of WKV-5, WKV-6 and WKV-7, which jax_rwkv/ops/wkv6 and wkv7 call.
//
// Each takes its inputs first: r, w, k, v, then a and b for WKV-7 or u for the others. The state
// follows. Leading axes are flattened into the batch.
//
// jax_rwkv/ops/rwkv7_block calls WKV-7 with its gates. After v come the rate, v_first?, the blend?
// and the parameters.
#include "handlers/step_state.h"
#include "kernels/wkv6/launch.h"
#include "kernels/wkv7/launch.h"

namespace jax_rwkv {
namespace {

constexpr int kGated = 0;  // The version of WKV-7 with its gates.

template <int kVersion>
using Kernels = std::conditional_t<kVersion == 7 || kVersion == kGated, Wkv7, Wkv6>;
template <int kVersion>
constexpr size_t kInputs = kVersion == kGated ? 8
                           : kVersion == 7    ? 6
                                              : 5;

// The sizes and types that all of a call's buffers follow.
template <int kVersion>
struct Layout {
  // Reads them off r, w and the state, whose shape is [states..., H, N, N or 0].
  explicit Layout(Call& call) {
    const ffi::AnyBuffer r = call.peek(0);
    const auto dimensions = call.peek(kInputs<kVersion>).dimensions();
    const size_t rank = dimensions.size();
    if (!call.require(rank >= 3, "state must be [..., H, N, N]; got rank ", rank)) return;
    for (size_t axis = 0; axis + 3 < rank; ++axis) state_rows *= dimensions[axis];
    heads = call.narrow("the number of heads", dimensions[rank - 3]);
    head_size = call.narrow("the head size", dimensions[rank - 2]);
    tensor = {r.element_type(), static_cast<int64_t>(r.element_count())};
    decay = {kVersion == 5 ? ffi::F32 : call.peek(1).element_type()};
    state = {ffi::F32, state_rows * heads * head_size * head_size};
    dtype = call.dtype("r", tensor.type);
    decay_dtype = call.dtype("w", decay.type);
    call.require(decay.type == tensor.type || decay.type == ffi::F32, "w must be ", tensor.type,
                 " like r, or F32; got ", decay.type);
  }

  void set_sizes(int64_t batch, int time) {
    bonus = {ffi::F32, batch * heads * head_size};
    tensor.elements = bonus.elements * time;
    decay.elements = kVersion == 5 ? bonus.elements : tensor.elements;
  }

  Inputs take_inputs(Call& call) const {
    Inputs inputs{call.operand("r", tensor), call.operand("w", decay), call.operand("k", tensor),
                  call.operand("v", tensor)};
    if (kVersion == 7) {
      inputs.a = call.operand("a", tensor);
      inputs.b = call.operand("b", tensor);
    } else if (kVersion == kGated) {
      call.require(
          tensor.type == ffi::BF16 && decay.type == ffi::BF16 && head_size == Wkv7::kGatedHeadSize,
          "the gates need BF16 and a head size of ", Wkv7::kGatedHeadSize);
      inputs.rate = call.operand("rate", tensor);
      inputs.v_first = call.operand("v_first", tensor.optional());
      inputs.blend = call.operand("blend", like(inputs.v_first));
      inputs.u = call.operand<float>("parameters", parameters());
    } else {
      inputs.u = call.operand<float>("u", bonus);
    }
    inputs.constant_decay = kVersion == 5;
    return inputs;
  }

  // A tensor that is absent if `other` is.
  Expected like(const void* other) const {
    return other ? tensor : Expected{tensor.type, 0}.optional();
  }

  Expected parameters(int64_t copies = 1) const {
    return {ffi::F32, copies * Wkv7::kGateParameters * bonus.elements};
  }

  Expected scores() const { return {ffi::F32, tensor.elements / head_size, 4}; }

  int64_t state_rows = 1;
  int heads = 1, head_size = 1;
  DType dtype{}, decay_dtype{};
  Expected tensor{}, decay{}, bonus{}, state{};
};

// The operands that both passes start with: (inputs, state?, flags?).
template <int kVersion>
struct SequenceOperands {
  explicit SequenceOperands(Call& call) : layout(call) {
    const int size = layout.head_size;
    call.require(size == 32 || size == 64 || size == 128,
                 "the head size must be 32, 64 or 128; got ", size);
    const int64_t blocks = call.narrow("batch times heads", layout.state_rows * layout.heads);
    if (!call.ok()) return;
    const int time = call.narrow("the sequence length", layout.tensor.elements / (blocks * size));
    const auto count = [&](int tokens) { return blocks * ((time + int64_t{tokens} - 1) / tokens); };
    layout.set_sizes(layout.state_rows, time);
    inputs = layout.take_inputs(call);
    state = call.operand<float>("state", layout.state.optional());
    const auto* flags =
        call.operand<uint32_t>("flags", Expected{ffi::U32, count(kChunkTokens), 4}.optional());
    sequences = {layout.state_rows,  time, layout.heads, size, layout.dtype,
                 layout.decay_dtype, flags};
    records = {is_float32() ? ffi::F32 : ffi::BF16,
               count(span_tokens(layout.dtype, size)) *
                   Kernels<kVersion>::record_elements(layout.dtype, size)};
  }

  bool is_float32() const { return layout.dtype == DType::kFloat32; }

  Layout<kVersion> layout;
  Inputs inputs{};
  const float* state = nullptr;
  Sequences sequences{};
  Expected records{};
};

// (inputs, state?, flags?) -> (y, final state, records?)
template <int kVersion>
void forward(Call& call) {
  if (!call.require_counts(kInputs<kVersion> + 2, 3)) return;
  const SequenceOperands<kVersion> given(call);
  const ForwardCall work{given.sequences,
                         given.inputs,
                         given.state,
                         call.result("y", given.layout.tensor),
                         call.result<float>("final state", given.layout.state),
                         call.result("records", given.records.optional())};
  using Op = Kernels<kVersion>;
  call.enqueue([&](cudaStream_t stream) {
    return (given.is_float32() ? Op::recurrent_forward : Op::chunked_forward)(work, stream);
  });
}

// dr, dw (empty for WKV-5), dk, dv, then da and db for WKV-7 or the sums for the others.
template <int kVersion>
Gradients take_gradients(Call& call, const Layout<kVersion>& layout) {
  Gradients gradients{
      call.result("dr", layout.tensor),
      call.result("dw", kVersion == 5 ? Expected{ffi::F32, 0}.optional() : layout.decay),
      call.result("dk", layout.tensor), call.result("dv", layout.tensor)};
  if (kVersion == 7) {
    gradients.a = call.result("da", layout.tensor);
    gradients.b = call.result("db", layout.tensor);
  } else if (call.ok()) {
    const int64_t each = 2 * layout.bonus.elements;
    gradients.partials = std::max<int64_t>(call.peek_result(4).element_count() / each, 2);
    gradients.sums = call.result<float>("sums", {ffi::F32, gradients.partials * each});
  }
  return gradients;
}

// (inputs, state?, flags?, records, dy, d final state?) -> (gradients, d state?, scratch)
template <int kVersion>
void backward(Call& call) {
  if (!call.require_counts(kInputs<kVersion> + 5, kInputs<kVersion> + 2)) return;
  const SequenceOperands<kVersion> given(call);
  const Expected& state = given.layout.state;
  const BackwardCall work{
      given.sequences,
      given.inputs,
      call.operand("records", given.records),
      call.operand("dy", given.layout.tensor),
      call.operand<float>("d final state", state.optional()),
      take_gradients(call, given.layout),
      call.result<float>("d state", state.optional()),
      call.result<float>("scratch", given.is_float32() ? state : state.optional())};
  using Op = Kernels<kVersion>;
  call.enqueue([&](cudaStream_t stream) {
    return (given.is_float32() ? Op::recurrent_backward : Op::chunked_backward)(work, stream);
  });
}

// (inputs, state?, flags?) -> (y, final state, records?, the bonus's v, the score)
void gated_forward(Call& call) {
  if (!call.require_counts(kInputs<kGated> + 2, 5)) return;
  const SequenceOperands<kGated> given(call);
  const Layout<kGated>& layout = given.layout;
  const GatedForwardCall work{
      {given.sequences, given.inputs, given.state, call.result("y", layout.tensor),
       call.result<float>("final state", layout.state),
       call.result("records", given.records.optional())},
      call.result("the bonus's v", layout.tensor),
      call.result<float>("score", layout.scores())};
  call.enqueue([&](cudaStream_t stream) { return Wkv7::gated_forward(work, stream); });
}

// (inputs, state?, flags?, records, dy, the bonus's dv, d score, d v_first?, d final state?)
// -> (the gradients of the inputs, the parameters' in parts, d state?)
void gated_backward(Call& call) {
  if (!call.require_counts(kInputs<kGated> + 8, kInputs<kGated> + 1)) return;
  const SequenceOperands<kGated> given(call);
  if (!call.ok()) return;
  const Layout<kGated>& layout = given.layout;
  const Expected tensor = layout.tensor, blended = layout.like(given.inputs.v_first);
  const int partials =
      call.narrow("partials", call.peek_result(7).element_count() / layout.parameters().elements);
  const GatedBackwardCall work{
      given.sequences,
      given.inputs,
      call.operand("records", given.records),
      call.operand("dy", tensor),
      call.operand("the bonus's dv", tensor),
      call.operand<float>("d score", layout.scores()),
      call.operand("the later blocks' d v_first", tensor.optional()),
      call.operand<float>("d final state", layout.state.optional()),
      {call.result("dr", tensor), call.result("dw", tensor), call.result("dk", tensor),
       call.result("dv", tensor), call.result("d rate", tensor), call.result("d v_first", blended),
       call.result("d blend", blended), call.result<float>("sums", layout.parameters(partials)),
       partials},
      call.result<float>("d state", layout.state.optional())};
  call.enqueue([&](cudaStream_t stream) { return Wkv7::gated_backward(work, stream); });
}

// The inputs, then what step_state.h describes.
template <int kVersion, bool kPooled>
void one_token(Call& call) {
  if (!call.require_counts(kInputs<kVersion> + 2 + kPooled, 2)) return;
  Layout<kVersion> layout(call);
  const int heads = layout.heads, size = layout.head_size;
  call.require(size <= 128, "the head size must be at most 128; got ", size);
  const int64_t batch =
      kPooled ? call.peek(kInputs<kVersion> + 2).element_count() : layout.state_rows;
  call.narrow("batch times heads", batch * heads);
  if (!call.ok()) return;
  layout.set_sizes(batch, 1);
  for (Expected* input : {&layout.tensor, &layout.decay, &layout.bonus})
    *input = input->by_element();
  if (size % 4) layout.state = layout.state.by_element();

  StepCall work{
      batch, heads, size, size, layout.dtype, layout.decay_dtype, layout.take_inputs(call)};
  take_step_state(call, work, kPooled, batch, heads, layout.state_rows, layout.state,
                  layout.tensor);
  call.enqueue([&](cudaStream_t stream) { return Kernels<kVersion>::step(work, stream); });
}

}  // namespace

std::vector<Target> matrix_state_targets() {
  return {target<forward<5>>("jax_rwkv_wkv5_forward"),
          target<backward<5>>("jax_rwkv_wkv5_backward"),
          target<forward<6>>("jax_rwkv_wkv6_forward"),
          target<backward<6>>("jax_rwkv_wkv6_backward"),
          target<one_token<6, false>>("jax_rwkv_wkv6_step"),
          target<one_token<6, true>>("jax_rwkv_wkv6_step_pooled"),
          target<forward<7>>("jax_rwkv_wkv7_forward"),
          target<backward<7>>("jax_rwkv_wkv7_backward"),
          target<gated_forward>("jax_rwkv_gated_wkv7_forward"),
          target<gated_backward>("jax_rwkv_gated_wkv7_backward"),
          target<one_token<7, false>>("jax_rwkv_wkv7_step"),
          target<one_token<7, true>>("jax_rwkv_wkv7_step_pooled")};
}

}  // namespace jax_rwkv
