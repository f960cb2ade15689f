// The mHC handlers. jax_rwkv/ops/mhc/cuda.py is their caller. Leading axes are flattened.
#include "handlers/call.h"
#include "kernels/mhc/launch.h"

namespace jax_rwkv {
namespace mhc {
namespace {

// How many pieces of `piece` elements the first operand holds.
int leading_size(Call& call, int64_t piece) {
  const int count = call.narrow("the number of tokens", call.peek(0).element_count() / piece);
  return call.ok() ? count : 1;
}

int stream_count(Call& call, const char* name, size_t operand) {
  const int streams = call.size(name, call.peek(operand), -2);
  call.require(streams <= kMaxStreams, name, " must be at most ", kMaxStreams, "; got ", streams);
  return call.ok() ? streams : 1;
}

// The operands (x, h, y?, g?) that both passes start with, and the buffers that follow from them.
struct MixOperands {
  explicit MixOperands(Call& call) {
    const ffi::DataType type = call.peek(0).element_type();
    const int inputs = stream_count(call, "x's streams", 0);
    const int outputs = stream_count(call, "h's rows", 1);
    const int channels = call.size("x's channels", call.peek(0), -1);
    const int tokens = leading_size(call, int64_t{inputs} * channels);
    const int64_t stream = int64_t{tokens} * channels, rows = int64_t{tokens} * outputs;
    const bool has_y = call.peek(2).element_count();
    x = {type, stream * inputs};
    h = {ffi::F32, rows * inputs, 4};
    y = has_y ? Expected{type, stream} : Expected{type, 0}.optional();
    g = has_y ? Expected{ffi::F32, rows, 4} : Expected{ffi::F32, 0}.optional();
    out = {type, stream * outputs};
    mixture = {tokens,
               outputs,
               inputs,
               channels,
               call.dtype("x", type),
               call.operand("x", x),
               call.operand<float>("h", h),
               call.operand("y", y),
               call.operand<float>("g", g)};
  }

  Expected x{}, h{}, y{}, g{}, out{};
  Mixture mixture{};
};

// (x, h, y?, g?) -> out
void mix(Call& call) {
  if (!call.require_counts(4, 1)) return;
  const MixOperands given(call);
  void* out = call.result("out", given.out);
  call.enqueue([&](cudaStream_t stream) { return mix_forward(given.mixture, out, stream); });
}

// (x, h, y?, g?, d out) -> (dx, dh, dy?, dg?)
void mix_gradients(Call& call) {
  if (!call.require_counts(5, 4)) return;
  const MixOperands given(call);
  const void* d_out = call.operand("d out", given.out);
  const MixtureGradients gradients{call.result("dx", given.x), call.result<float>("dh", given.h),
                                   call.result("dy", given.y), call.result<float>("dg", given.g)};
  call.enqueue(
      [&](cudaStream_t stream) { return mix_backward(given.mixture, d_out, gradients, stream); });
}

// logits -> matrices, or (logits, cotangent) -> gradient
template <bool kBackward>
void balance(Call& call) {
  if (!call.require_counts(1 + kBackward, 1)) return;
  const int streams = stream_count(call, "logits' rows", 0);
  const int matrices = leading_size(call, streams * streams);
  const Expected tensor{ffi::F32, int64_t{matrices} * streams * streams, 4};
  const SinkhornCall work{matrices,
                          streams,
                          call.narrow("num_iters", call.attribute<int64_t>("num_iters")),
                          call.attribute<float>("eps"),
                          call.operand<float>("logits", tensor),
                          kBackward ? call.operand<float>("cotangent", tensor) : nullptr,
                          call.result<float>("result", tensor)};
  call.enqueue([&](cudaStream_t stream) { return sinkhorn(work, stream); });
}

// x -> y, or (x, cotangent) -> gradient
template <bool kBackward>
void normalise(Call& call) {
  if (!call.require_counts(1 + kBackward, 1)) return;
  const int channels = call.size("x's channels", call.peek(0), -1);
  const int rows = leading_size(call, channels);
  const Expected tensor{call.peek(0).element_type(), int64_t{rows} * channels};
  const NormCall work{rows,
                      channels,
                      call.dtype("x", tensor.type),
                      call.attribute<float>("eps"),
                      call.operand("x", tensor),
                      kBackward ? call.operand("cotangent", tensor) : nullptr,
                      call.result("result", tensor)};
  call.enqueue([&](cudaStream_t stream) { return rmsnorm(work, stream); });
}

}  // namespace
}  // namespace mhc

std::vector<Target> mhc_targets() {
  return {target<mhc::mix>("jax_rwkv_mhc_mix_forward"),
          target<mhc::mix_gradients>("jax_rwkv_mhc_mix_backward"),
          target<mhc::balance<false>>("jax_rwkv_mhc_sinkhorn_forward"),
          target<mhc::balance<true>>("jax_rwkv_mhc_sinkhorn_backward"),
          target<mhc::normalise<false>>("jax_rwkv_mhc_rmsnorm_forward"),
          target<mhc::normalise<true>>("jax_rwkv_mhc_rmsnorm_backward")};
}

}  // namespace jax_rwkv
