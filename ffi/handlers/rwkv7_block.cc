// The handlers of the RWKV-7 block's fused kernels. jax_rwkv/ops/rwkv7_block/cuda.py is their
// caller.
//
// The parameters are the last operands. A backward handler gives the activations' gradients, and
// then the parameters' in parts.
#include "handlers/call.h"
#include "kernels/rwkv7_block/launch.h"

namespace jax_rwkv {
namespace rwkv7_block {
namespace {

// The sizes of a call, and what each kind of buffer must therefore be.
struct Layout {
  // `lead` is an activation, of `time` tokens to a row.
  Layout(Call& call, ffi::AnyBuffer lead, int time, int64_t channels, ffi::DataType type,
         ffi::AnyBuffer any_parameter) {
    extent.time = time;
    extent.channels = call.narrow("the number of channels", channels);
    extent.stretches = call.attribute<int32_t>("stretches");
    extent.dtype = call.dtype("an activation", type);
    extent.parameter_dtype = call.dtype("a parameter", any_parameter.element_type());
    call.require(extent.stretches >= 1 && extent.stretches <= time, "stretches must be from 1 to ",
                 time, "; got ", extent.stretches);
    if (!call.ok()) return;
    const int64_t rows = extent.rows = call.narrow("rows", lead.element_count() / time / channels);
    const int64_t copies = any_parameter.element_count() / channels;
    if (!call.require(copies && rows % copies == 0, "parameters must serve whole rows")) return;
    extent.rows_per_parameter = rows / copies;
    tokens = rows * time;
    blocks = call.narrow("rows times stretches", rows * extent.stretches);
    tensor = {type, tokens * channels};
    wide = {ffi::F32, tokens * channels};
    parameter = {any_parameter.element_type(), copies * channels};
  }

  void read_parameters(Call& call, const void** parameters, int count) const {
    for (int i = 0; i < count; ++i) parameters[i] = call.operand("a parameter", parameter);
  }

  PartialSums sums(Call& call, int count) const {
    return call.result<float>("sums", {ffi::F32, blocks * count * extent.channels});
  }

  Extent extent{};
  int64_t tokens = 0, blocks = 0;
  Expected tensor{}, wide{}, parameter{};
};

// Reads the same structs from a call's results or, as inputs or cotangents, from its operands.
struct Buffers {
  template <class Element = void>
  Element* next(const char* name, const Expected& expected) const {
    return are_results ? call.result<Element>(name, expected)
                       : const_cast<Element*>(call.operand<Element>(name, expected));
  }

  Call& call;
  bool are_results;
};

// For activations [..., T, C], of which the first operand is one.
struct MixLayout : Layout {
  MixLayout(Call& call, int mixes, ffi::DataType type, ffi::AnyBuffer any_parameter)
      : Layout(call, call.peek(0), call.size("time", call.peek(0), -2),
               call.size("channels", call.peek(0), -1), type, any_parameter),
        mixes(mixes),
        per_row{ffi::F32, int64_t{extent.rows} * extent.channels},
        per_token{ffi::F32, tokens, 4},
        coarse{ffi::BF16, tensor.elements} {
    const int width = norm_channels_per_thread(extent.channels);
    call.require(extent.channels % 8 == 0 && extent.channels <= width * kMaxNormThreads,
                 "the channels must be a multiple of 8 up to ", width * kMaxNormThreads, "; got ",
                 extent.channels);
  }

  // (carried, mask, reset)
  MixCall read_shift(Call& call) const {
    const Expected flags = Expected{ffi::PRED, tokens, 1}.optional();
    return {extent, mixes, call.operand<float>("carried", per_row),
            call.operand<bool>("mask", flags), call.operand<bool>("reset", flags)};
  }

  void read_norm_and_shares(Call& call, MixCall& work) const {
    read_parameters(call, work.parameters, 2 + mixes);
    std::fill(work.parameters + 2 + mixes, std::end(work.parameters), work.parameters[0]);
  }

  Stream read_stream(const Buffers& from, bool is_optional = false) const {
    return {from.next("the coarse part", is_optional ? coarse.optional() : coarse),
            from.next("the rest", is_optional ? tensor.optional() : tensor)};
  }

  MixResults read_results(const Buffers& from) const {
    MixResults results{from.next<float>("the carried token", per_row), read_stream(from, true),
                       from.next("the standard tokens", tensor.optional())};
    for (int i = 0; i < mixes; ++i) results.mixed[i] = from.next("a mix", tensor);
    return results;
  }

  int mixes;
  Expected per_row, per_token, coarse;
};

int count_mixes(Call& call) {
  const int mixes = call.attribute<int32_t>("mixes");
  call.require(mixes == 1 || mixes == 3 || mixes == kMaxMixes, "mixes must be 1, 3 or 6; got ",
               mixes);
  return mixes;
}

// (coarse, rest, carried, mask, reset, scale, bias, *shares)
// -> (carried, coarse, rest, standard, *mixed, factors)
void mix(Call& call) {
  const int mixes = count_mixes(call);
  if (!call.require_counts(7 + mixes, 5 + mixes)) return;
  const MixLayout layout(call, mixes, call.peek(1).element_type(), call.peek(5));
  const Stream given = layout.read_stream({call, false});
  const float eps = call.attribute<float>("eps");
  MixCall work = layout.read_shift(call);
  layout.read_norm_and_shares(call, work);
  const MixResults results = layout.read_results({call, true});
  call.require(!results.stream.coarse == !results.stream.rest, "a stream has two parts or none");
  float* factors = call.result<float>("factors", layout.per_token.optional());
  call.enqueue(
      [&](cudaStream_t stream) { return mix_forward(work, given, eps, results, factors, stream); });
}

// (standard, factors, carried, mask, reset, *cotangents, scale, bias, *shares)
// -> (dcoarse, drest, dcarried, sums)
void mix_gradients(Call& call) {
  const int mixes = count_mixes(call);
  if (!call.require_counts(11 + 2 * mixes, 4)) return;
  const MixLayout layout(call, mixes, call.peek(0).element_type(), call.peek(9 + mixes));
  call.require(layout.parameter.type == ffi::F32, "parameters must be F32");
  const MixRecord record{call.operand("the standard tokens", layout.tensor),
                         call.operand<float>("factors", layout.per_token)};
  MixCall work = layout.read_shift(call);
  const MixResults cotangents = layout.read_results({call, false});
  layout.read_norm_and_shares(call, work);
  const MixGradients gradients{layout.read_stream({call, true}),
                               call.result<float>("dcarried", layout.per_row),
                               layout.sums(call, 2 + mixes)};
  call.enqueue([&](cudaStream_t stream) {
    return mix_backward(work, record, cotangents, gradients, stream);
  });
}

// For activations that XLA shows as [..., H, T, N].
struct HeadLayout : Layout {
  HeadLayout(Call& call, ffi::AnyBuffer lead, ffi::AnyBuffer any_parameter)
      : Layout(call, lead, call.size("time", lead, -2),
               int64_t{call.size("heads", lead, -3)} * call.size("the head size", lead, -1),
               lead.element_type(), any_parameter),
        head_size(call.size("the head size", lead, -1)),
        per_head{ffi::F32, tokens * (extent.channels / head_size), 4} {
    call.require(head_size >= 4 && head_size <= kMaxHeadSize && !(head_size & (head_size - 1)),
                 "the head size must be a power of two from 4 to ", kMaxHeadSize, "; got ",
                 head_size);
  }

  int head_size;
  Expected per_head;
};

// (r, k, v, decay, rate, v_first, blend, mask, w0, a0, v0, k_k, k_a, r_k)
// -> (log_decay, k, v, a, b, score)
// The backward pass takes their cotangents after the mask, and then those of r and the bonus's v.
template <bool kBackward>
void gates(Call& call) {
  if (!call.require_counts(kBackward ? 22 : 14, kBackward ? 8 : 6)) return;
  const HeadLayout layout(call, call.peek(0), call.peek(kBackward ? 16 : 8));
  const Expected tensor = layout.tensor;
  const Expected blended =
      call.peek(5).element_count() ? tensor : Expected{tensor.type, 0}.optional();
  const auto activations = [&](const Buffers& from) {
    return GateActivations{from.next("r", tensor),     from.next("k", tensor),
                           from.next("v", tensor),     from.next("decay", tensor),
                           from.next("rate", tensor),  from.next("v_first", blended),
                           from.next("blend", blended)};
  };
  GateCall work{layout.extent, layout.head_size, activations({call, false})};
  work.mask =
      call.operand<bool>("mask", Expected{ffi::PRED, layout.per_head.elements, 1}.optional());
  const Buffers buffers{call, !kBackward};
  const GateResults results{buffers.next<float>("log_decay", layout.wide),
                            buffers.next("the key", tensor),
                            buffers.next("the value", tensor),
                            buffers.next("a", tensor),
                            buffers.next("b", tensor),
                            buffers.next<float>("score", layout.per_head)};
  GateCotangents cotangents{results};
  if constexpr (kBackward) {
    cotangents.r = call.operand("dr", tensor);
    cotangents.bonus_v = call.operand("the bonus's dv", tensor);
  }
  layout.read_parameters(call, work.parameters, 6);
  if constexpr (kBackward) {
    const GateActivations gradients = activations({call, true});
    const PartialSums sums = layout.sums(call, 6);
    call.enqueue([&](cudaStream_t stream) {
      return gates_backward(work, cotangents, gradients, sums, stream);
    });
  } else {
    call.enqueue([&](cudaStream_t stream) { return gates_forward(work, results, stream); });
  }
}

OutputActivations read_output(const Buffers& from, const Expected& tensor, const Expected& per_head,
                              bool has_gate = true) {
  return {from.next("y", tensor), from.next("v", tensor),
          has_gate ? from.next("gate", tensor) : nullptr, from.next<float>("score", per_head)};
}

// Reads what follows the activations and any factors, and starts the kernel.
template <bool kBackward, class... Factors>
void start_output(Call& call, const Layout& layout, const Expected& per_head, OutputCall work,
                  const Factors&... factors) {
  void* result = Buffers{call, !kBackward}.next("the output", layout.tensor);
  layout.read_parameters(call, work.parameters, 2);
  if constexpr (kBackward) {
    const OutputActivations gradients = read_output({call, true}, layout.tensor, per_head);
    const PartialSums sums = layout.sums(call, 2);
    call.enqueue([&](cudaStream_t stream) {
      return output_backward(work, factors..., result, gradients, sums, stream);
    });
  } else {
    call.enqueue(
        [&](cudaStream_t stream) { return output_forward(work, factors..., result, stream); });
  }
}

// (y, v, gate, score, scale, bias) -> the gated output
// The backward pass takes its cotangent after the score.
template <bool kBackward>
void output(Call& call) {
  if (!call.require_counts(kBackward ? 7 : 6, kBackward ? 5 : 1)) return;
  const HeadLayout layout(call, call.peek(0), call.peek(kBackward ? 5 : 4));
  const OutputCall work{layout.extent, layout.head_size, call.attribute<float>("eps"),
                        read_output({call, false}, layout.tensor, layout.per_head)};
  start_output<kBackward>(call, layout, layout.per_head, work);
}

// (y [..., T, H, N], v, score, hidden [..., T, R], matrix [R, H N], scale, bias) -> the same
// The backward pass takes its cotangent after the matrix, and gives what that of `output` gives.
template <bool kBackward>
void factored_output(Call& call) {
  if (!call.require_counts(kBackward ? 8 : 7, kBackward ? 5 : 1)) return;
  const int channels = call.size("channels", call.peek(4), -1);
  const int64_t rank = call.size("the rank", call.peek(4), -2);
  const Layout layout(call, call.peek(0), call.size("time", call.peek(0), -3), channels, ffi::BF16,
                      call.peek(kBackward ? 6 : 5));
  call.require(channels % kFactoredStrip == 0 && rank % 8 == 0,
               "the channels must be a multiple of ", kFactoredStrip, ", and the rank of 8; got ",
               channels, " and ", rank);
  call.require(layout.extent.stretches % kFactoredWarps == 0, "stretches must be a multiple of ",
               kFactoredWarps, "; got ", layout.extent.stretches);
  call.require(layout.parameter.type != ffi::F16, "parameters must be BF16 or F32");
  call.narrow("twice the number of tokens", 2 * layout.tokens);
  const Expected per_head{ffi::F32, layout.tensor.elements / kFactoredHeadSize, 4};
  const OutputCall work{layout.extent, kFactoredHeadSize, call.attribute<float>("eps"),
                        read_output({call, false}, layout.tensor, per_head, false)};
  const GateFactors factors{static_cast<int>(rank),
                            call.operand("hidden", {ffi::BF16, layout.tokens * rank}),
                            call.operand("the matrix", {ffi::BF16, rank * channels})};
  start_output<kBackward>(call, layout, per_head, work, factors);
}

// (x, matrix, x, matrix...) -> (y, y...). `activations` has the initial of each: n, t or s.
void thin_products(Call& call) {
  const auto activations = call.attribute<std::string_view>("activations");
  ProductsCall work{};
  const int count = work.count = activations.size();
  call.require(count >= 1 && count <= kMaxProducts, "expected 1 to 4 products; got ", count);
  if (!call.require_counts(2 * count, count)) return;
  const ffi::DataType type = call.peek(0).element_type();
  work.dtype = call.dtype("x", type);
  const int64_t rows = work.rows =
      call.narrow("rows", call.peek(0).element_count() / call.size("x's inputs", call.peek(0), -1));
  for (int i = 0; i < count; ++i) {
    Product& product = work.products[i];
    const int64_t inputs = product.inputs = call.size("inputs", call.peek(2 * i + 1), -2);
    const int outputs = product.outputs = call.size("outputs", call.peek(2 * i + 1), -1);
    call.require(outputs % 8 == 0, "outputs must be a multiple of 8; got ", outputs);
    product.activation = activations[i] == 't'   ? Activation::kTanh
                         : activations[i] == 's' ? Activation::kSigmoid
                                                 : Activation::kNone;
    product.x = call.operand("x", Expected{type, rows * inputs}.by_element());
    product.matrix = call.operand("a matrix", {type, inputs * outputs});
    product.y = call.result("y", Expected{type, rows * outputs}.by_element());
  }
  call.enqueue([&](cudaStream_t stream) { return products(work, stream); });
}

}  // namespace
}  // namespace rwkv7_block

std::vector<Target> rwkv7_block_targets() {
  return {target<rwkv7_block::mix>("jax_rwkv_block_mix_forward"),
          target<rwkv7_block::mix_gradients>("jax_rwkv_block_mix_backward"),
          target<rwkv7_block::gates<false>>("jax_rwkv_block_gates_forward"),
          target<rwkv7_block::gates<true>>("jax_rwkv_block_gates_backward"),
          target<rwkv7_block::output<false>>("jax_rwkv_block_output_forward"),
          target<rwkv7_block::output<true>>("jax_rwkv_block_output_backward"),
          target<rwkv7_block::factored_output<false>>("jax_rwkv_block_factored_output_forward"),
          target<rwkv7_block::factored_output<true>>("jax_rwkv_block_factored_output_backward"),
          target<rwkv7_block::thin_products>("jax_rwkv_block_products")};
}

}  // namespace jax_rwkv
