// The handlers of the delta rule, which jax_rwkv/ops/delta_rule calls.
//
// A sequence's heads come as G groups of R, and q and k have one head for each group: its state is
// [..., G, R, N, N]. A step's is [..., H, K, V]. Leading axes are flattened into the batch.
#include "handlers/step_state.h"
#include "kernels/delta_rule/launch.h"

namespace jax_rwkv {
namespace {

constexpr size_t kInputs = 5;  // q, k, v, w and beta.

// The sizes and types that all of a call's buffers follow.
struct Layout {
  // Only the state's axes can be trusted: XLA may show a tensor with its heads in front.
  Layout(Call& call, bool is_sequence)
      : type(call.peek(0).element_type()), dtype(call.dtype("q", type)) {
    const ffi::AnyBuffer given = call.peek(kInputs);
    const int head_axis = is_sequence ? -4 : -3;
    group = is_sequence ? call.size("state", given, -3) : 1;
    heads =
        call.narrow("the number of heads", int64_t{group} * call.size("state", given, head_axis));
    keys = call.size("state", given, -2);
    values = is_sequence ? keys : call.size("state", given, -1);
    const auto dimensions = given.dimensions();
    const int row_axes = static_cast<int>(dimensions.size()) + head_axis;
    for (int axis = 0; axis < row_axes; ++axis) state_rows *= dimensions[axis];
    state = {ffi::F32, state_rows * heads * keys * values};
  }

  Inputs take_inputs(Call& call, const Expected& k, const Expected& v, const Expected& w,
                     const Expected& beta) const {
    Inputs inputs{};
    inputs.r = call.operand("q", k);
    inputs.k = call.operand("k", k);
    inputs.v = call.operand("v", v);
    inputs.w = call.operand("w", w);
    inputs.gates = call.operand("beta", beta);
    inputs.scale = call.attribute<float>("scale");
    inputs.normalize = call.attribute<bool>("normalize");
    return inputs;
  }

  ffi::DataType type;
  DType dtype;
  int keys, values, group, heads;
  int64_t state_rows = 1;
  Expected state{};
};

// The operands that both passes start with: (q, k, v, w, beta, state?, flags?).
struct SequenceOperands {
  explicit SequenceOperands(Call& call) : layout(call, /*is_sequence=*/true) {
    const int size = layout.keys;
    call.require(layout.dtype != DType::kFloat32, "q must be BF16 or F16; got F32");
    call.require(size == 64 || size == 128, "the head size must be 64 or 128; got ", size);
    const int64_t blocks = call.narrow("batch times heads", layout.state_rows * layout.heads);
    if (!call.ok()) return;
    const int time =
        call.narrow("the sequence length", call.peek(2).element_count() / (blocks * size));
    const auto count = [&](int tokens) { return blocks * ((time + int64_t{tokens} - 1) / tokens); };
    tensor = {layout.type, blocks * time * size};
    beta = Expected{ffi::F32, blocks * time}.by_element();
    const bool by_channel = static_cast<int64_t>(call.peek(3).element_count()) > beta.elements;
    decay = by_channel ? Expected{ffi::F32, tensor.elements} : beta;
    records = {ffi::BF16,
               count(span_tokens(layout.dtype, size)) * DeltaRule::record_elements(size)};
    seams = Expected{ffi::F32, blocks * most_seams(time, size) * seam_words(size)}.by_element();
    inputs = layout.take_inputs(call, {layout.type, tensor.elements / layout.group}, tensor, decay,
                                beta);
    state = call.operand<float>("state", layout.state.optional());
    const auto* flags =
        call.operand<uint32_t>("flags", Expected{ffi::U32, count(kChunkTokens), 4}.optional());
    const DType decay_dtype = by_channel ? DType::kFloat32 : layout.dtype;
    sequences = {layout.state_rows, time,        layout.heads, size,
                 layout.dtype,      decay_dtype, flags,        layout.group};
  }

  Layout layout;
  Expected tensor{}, decay{}, beta{}, records{}, seams{};
  Inputs inputs{};
  const float* state = nullptr;
  Sequences sequences{};
};

// (inputs, state?, flags?) -> (y, final state, records?, seams)
void forward(Call& call) {
  if (!call.require_counts(kInputs + 2, 4)) return;
  const SequenceOperands given(call);
  ForwardCall work{given.sequences,
                   given.inputs,
                   given.state,
                   call.result("y", given.tensor),
                   call.result<float>("final state", given.layout.state),
                   call.result("records", given.records.optional())};
  work.sequences.seams = call.result("seams", given.seams);
  call.enqueue([&](cudaStream_t stream) { return DeltaRule::forward(work, stream); });
}

// (inputs, state?, flags?, records, dy, d final state?) -> (gradients, d state?, seams)
void backward(Call& call) {
  if (!call.require_counts(kInputs + 5, kInputs + 2)) return;
  const SequenceOperands given(call);
  const Expected state = given.layout.state.optional();
  BackwardCall work{given.sequences, given.inputs, call.operand("records", given.records),
                    call.operand("dy", given.tensor), call.operand<float>("d final state", state)};
  work.gradients.r = call.result("dq", given.tensor);
  work.gradients.k = call.result("dk", given.tensor);
  work.gradients.v = call.result("dv", given.tensor);
  work.gradients.w = call.result("dw", given.decay);
  work.gradients.gates = call.result("d beta", given.beta);
  work.d_state = call.result<float>("d state", state);
  work.sequences.seams = call.result("seams", given.seams);
  call.enqueue([&](cudaStream_t stream) { return DeltaRule::backward(work, stream); });
}

// q, k, v, w and beta, then what step_state.h describes.
template <bool kPooled>
void one_token(Call& call) {
  if (!call.require_counts(kInputs + 2 + kPooled, 2)) return;
  const Layout layout(call, /*is_sequence=*/false);
  const int decays = call.size("w", call.peek(3), -1);
  call.require(layout.keys <= 128, "keys must have at most 128 channels; got ", layout.keys);
  call.require(decays == 1 || decays == layout.keys, "w must have 1 or ", layout.keys,
               " channels; got ", decays);
  const int64_t batch = kPooled ? call.peek(kInputs + 2).element_count() : layout.state_rows;
  const int64_t heads = call.narrow("batch times heads", batch * layout.heads);
  const auto coefficients = [&](const char* name, size_t operand, int64_t elements) {
    const ffi::DataType type = call.peek(operand).element_type();
    call.require(type == layout.type || type == ffi::F32, name, " must be ", layout.type,
                 " like q, or F32; got ", type);
    return Expected{type, elements}.by_element();
  };
  const Expected w = coefficients("w", 3, heads * decays), beta = coefficients("beta", 4, heads);
  if (!call.ok()) return;
  const Expected k = Expected{layout.type, heads * layout.keys}.by_element();
  const Expected v = Expected{layout.type, heads * layout.values}.by_element();
  DeltaStepCall work{{batch, layout.heads, layout.keys, layout.values, layout.dtype,
                      call.dtype("w", w.type), layout.take_inputs(call, k, v, w, beta)},
                     decays,
                     call.dtype("beta", beta.type)};
  take_step_state(call, work, kPooled, batch, layout.heads, layout.state_rows,
                  layout.values % 4 ? layout.state.by_element() : layout.state, v);
  call.enqueue([&](cudaStream_t stream) { return DeltaRule::step(work, stream); });
}

}  // namespace

std::vector<Target> delta_rule_targets() {
  return {target<forward>("jax_rwkv_delta_rule_forward"),
          target<backward>("jax_rwkv_delta_rule_backward"),
          target<one_token<false>>("jax_rwkv_delta_rule_step"),
          target<one_token<true>>("jax_rwkv_delta_rule_step_pooled")};
}

}  // namespace jax_rwkv
