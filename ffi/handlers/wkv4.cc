// The WKV-4 handlers, which jax_rwkv/ops/wkv4 calls.
//
// Each takes w, k, v and u first. Leading axes are flattened into the batch.
#include "handlers/step_state.h"
#include "kernels/wkv4/launch.h"

namespace jax_rwkv {
namespace wkv4 {
namespace {

// The inputs, and the sizes of the buffers that follow from them.
struct Operands {
  explicit Operands(Call& call) {
    const ffi::AnyBuffer w = call.peek(0), k = call.peek(1);
    const size_t rank = w.dimensions().size();
    if (!call.require(rank > 1, "w must be [..., C, 1]; got rank ", rank)) return;
    inputs.channels = call.narrow("the number of channels", w.dimensions()[rank - 2]);
    elements = call.narrow("batch times channels", w.element_count());
    if (!call.ok()) return;
    inputs.batch = elements / inputs.channels;
    inputs.time = call.narrow("the sequence length", k.element_count() / elements);
    inputs.dtype = call.dtype("k", k.element_type());
    tensor = each(k.element_type(), inputs.time);
    inputs.w = call.operand<float>("w", each(ffi::F32, 1));
    inputs.k = call.operand("k", tensor);
    inputs.v = call.operand("v", tensor);
    inputs.u = call.operand<float>("u", each(ffi::F32, 1));
  }

  // `count` numbers for each row and channel.
  Expected each(ffi::DataType type, int64_t count) const {
    return Expected{type, elements * count}.by_element();
  }
  int64_t chunks() const { return (inputs.time + kChunkTokens - 1) / kChunkTokens; }
  Expected state() const { return each(ffi::F32, kStateParts); }
  Expected flags() const { return each(ffi::U32, chunks()).optional(); }
  Expected records() const { return each(ffi::F32, kStateParts * (chunks() + 1)); }

  Inputs inputs{};
  int64_t elements = 0;
  Expected tensor{};
};

// (inputs, state?, flags?) -> (y, final state, records?)
void handle_forward(Call& call) {
  if (!call.require_counts(6, 3)) return;
  const Operands given(call);
  const ForwardCall work{given.inputs,
                         call.operand<float>("state", given.state().optional()),
                         call.operand<uint32_t>("flags", given.flags()),
                         call.result("y", given.tensor),
                         call.result<float>("final state", given.state()),
                         call.result<float>("records", given.records().optional())};
  call.enqueue([&](cudaStream_t stream) { return forward(work, stream); });
}

// (inputs, state?, flags?, records, dy, d final state?) -> (dw, dk, dv, du, d state?)
void handle_backward(Call& call) {
  if (!call.require_counts(9, 5)) return;
  const Operands given(call);
  call.operand("state", given.state().optional());  // The records hold it too.
  const BackwardCall work{given.inputs,
                          call.operand<uint32_t>("flags", given.flags()),
                          call.operand<float>("records", given.records()),
                          call.operand("dy", given.tensor),
                          call.operand<float>("d final state", given.state().optional()),
                          call.result<float>("dw", given.each(ffi::F32, 1)),
                          call.result("dk", given.tensor),
                          call.result("dv", given.tensor),
                          call.result<float>("du", given.each(ffi::F32, 1)),
                          call.result<float>("d state", given.state().optional())};
  call.enqueue([&](cudaStream_t stream) { return backward(work, stream); });
}

// The inputs, then what step_state.h describes.
template <bool kPooled>
void handle_step(Call& call) {
  if (!call.require_counts(6 + kPooled, 2)) return;
  const Operands given(call);
  const Inputs& in = given.inputs;
  if (!call.require(in.time == 1, "k must hold one token; got ", in.time)) return;
  const int64_t state_size = int64_t{kStateParts} * in.channels;
  const int64_t pool_size = kPooled ? call.peek(4).element_count() / state_size : in.batch;
  StepCall work{in};
  take_step_state(call, work, kPooled, in.batch, in.channels, pool_size,
                  Expected{ffi::F32, pool_size * state_size}.by_element(), given.tensor);
  call.enqueue([&](cudaStream_t stream) { return step(work, stream); });
}

}  // namespace
}  // namespace wkv4

std::vector<Target> wkv4_targets() {
  return {target<wkv4::handle_forward>("jax_rwkv_wkv4_forward"),
          target<wkv4::handle_backward>("jax_rwkv_wkv4_backward"),
          target<wkv4::handle_step<false>>("jax_rwkv_wkv4_step"),
          target<wkv4::handle_step<true>>("jax_rwkv_wkv4_step_pooled")};
}

}  // namespace jax_rwkv
