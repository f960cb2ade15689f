// The handler of RWKV-7's decoding step. jax_rwkv/ops/rwkv7_decode/cuda.py is its caller.
#include "handlers/call.h"
#include "kernels/rwkv7_decode/chain.h"

namespace jax_rwkv {
namespace rwkv7_decode {
namespace {

// (x, slots, reset?, then each block's states and weights) -> (x, scratch..., each block's states)
class Step {
 public:
  explicit Step(Call& call) : call_(call) {}

  void run() {
    constexpr int kShared = 3, kScratch = 5, kStates = 3, kVectors = 19, kLowRank = 8, kLinear = 6;
    const int count = call_.attribute<int32_t>("blocks");
    quantized_ = call_.attribute<bool>("quantized");
    const int per_block = kStates + kVectors + kLowRank + kLinear * (quantized_ ? 5 : 1);
    if (!call_.require(count > 0, "there must be a block")) return;
    if (!call_.require_counts(kShared + count * per_block, 1 + kScratch + count * kStates)) return;
    take_shared(kShared, kShared + kStates);
    std::vector<Block> blocks;
    while (call_.ok() && static_cast<int>(blocks.size()) < count) blocks.push_back(take_block());
    call_.enqueue([&](cudaStream_t stream) { return step(work_, blocks, stream); });
  }

 private:
  void take_shared(int first_state, int first_vector) {
    rows_ = call_.size("x's rows", call_.peek(0), -2);
    width_ = call_.size("x's width", call_.peek(0), -1);
    pool_ = call_.size("the pool", call_.peek(first_state), -2);
    hidden_ = call_.size("the hidden width", call_.peek_result(3), -1);
    const int most_rows = quantized_ ? kMaxPortableRows : kMaxRows;
    call_.require(rows_ <= most_rows, "x must have at most ", most_rows, " rows; got ", rows_);
    call_.require(width_ <= kMaxWidth && width_ % kHeadSize == 0,
                  "the width must be a multiple of ", kHeadSize, " up to ", kMaxWidth, "; got ",
                  width_);
    call_.require(hidden_ <= kMaxHidden, "the hidden width is over ", kMaxHidden);
    type_ = call_.peek(first_vector).element_type();
    work_.dtype = call_.dtype("the parameters", type_);
    call_.require(work_.dtype != DType::kFloat32, "the parameters must have 16 bits");
    work_.norm_epsilon = call_.attribute<float>("norm_epsilon");
    work_.head_epsilon = call_.attribute<float>("head_epsilon");

    work_.rows = rows_, work_.width = width_;
    const int64_t size = rows_ * width_;
    work_.x = call_.operand<float>("x", {ffi::F32, size});
    work_.slots = {pool_, call_.operand<int32_t>("slots", {ffi::S32, rows_, 4}), nullptr, 1};
    work_.slots.reset = call_.operand<uint8_t>("reset", Expected{ffi::PRED, rows_, 1}.optional());
    work_.new_x = call_.result<float>("new x", {ffi::F32, size});
    work_.mixes = call_.result<uint16_t>("mixes", {ffi::U16, (kMaxMixes + 4) * size});
    work_.projections =
        call_.result<uint16_t>("projections", {ffi::U16, (kProjections + 1) * size});
    work_.hidden = call_.result<uint16_t>("hidden", {ffi::U16, rows_ * hidden_});
    work_.partial_sums = call_.result<float>("partial sums", {ffi::F32, (kMaxSplits + 1) * size});
    if (call_.ok()) work_.x_between = work_.partial_sums + kMaxSplits * size;
    work_.terms = call_.result<mm8::RowTerms>("terms", {ffi::F32, 3 * rows_ * kMaxParts * 4});
  }

  Block take_block() {
    Block block{};
    block.time_shift = take_state("time_shift", width_);
    block.wkv = take_state("wkv", width_ * kHeadSize);
    block.channel_shift = take_state("channel_shift", width_);
    block.time_norm = take_norm(kBlend);
    // The value's mix may be scaled for 8 bits, so the blend gets a copy of its own.
    block.time_norm.shares[kBlend] = block.time_norm.shares[kValue];
    HeadsCall& heads = block.heads;
    for (const void** vector : {&heads.w0, &heads.a0, &heads.v0, &heads.k_k, &heads.k_a, &heads.r_k,
                                &heads.scale, &heads.bias}) {
      *vector = take_vector();
    }
    block.channel_norm = take_norm(1);
    for (int i = kDecay; i < kProjections; ++i) {
      const int rank = call_.size("a rank", call_.peek_next(), -1);
      call_.require(rank <= width_, "a rank must be at most the width; got ", rank);
      block.down[i] = take_matrix(width_, rank, false);
      block.up[i] = take_matrix(rank, width_, false);
    }
    for (int i = 0; i < kDecay; ++i) block.down[i] = take_matrix(width_, width_, quantized_);
    block.output = take_matrix(width_, width_, quantized_);
    block.key = take_matrix(width_, hidden_, quantized_);
    block.value = take_matrix(hidden_, width_, quantized_);
    return block;
  }

  // The kernels work in place, and XLA may have dropped the alias.
  float* take_state(const char* name, int64_t row_size) {
    const Expected expected{ffi::F32, pool_ * row_size};
    const float* before = call_.operand<float>(name, expected);
    float* after = call_.result<float>(name, expected);
    if (after != before) {
      call_.enqueue([&](cudaStream_t stream) {
        return cudaMemcpyAsync(after, before, expected.elements * sizeof(float),
                               cudaMemcpyDeviceToDevice, stream);
      });
    }
    return after;
  }

  const void* take_vector() { return call_.operand("a vector", {type_, width_}); }

  Norm take_norm(int mixes) {
    Norm norm{take_vector(), take_vector()};
    for (int i = 0; i < mixes; ++i) norm.shares[i] = take_vector();
    return norm;
  }

  Matrix take_matrix(int inputs, int outputs, bool quantized) {
    call_.require(outputs % (quantized ? 16 : 8) == 0, "a matrix's rows must be whole 16 bytes");
    Matrix matrix{
        call_.operand("a matrix", {quantized ? ffi::U8 : type_, int64_t{inputs} * outputs})};
    if (quantized) {
      for (const float** each : {&matrix.mx, &matrix.rx}) {
        *each = call_.operand<float>("a column's factor", {ffi::F32, outputs});
      }
      for (const float** each : {&matrix.my, &matrix.ry}) {
        *each = call_.operand<float>("a row's factor", {ffi::F32, inputs});
      }
    }
    matrix.inputs = inputs, matrix.outputs = outputs;
    return matrix;
  }

  Call& call_;
  bool quantized_;
  int64_t rows_, width_, hidden_, pool_;
  ffi::DataType type_;
  StepCall work_{};
};

void decode(Call& call) { Step(call).run(); }

}  // namespace
}  // namespace rwkv7_decode

std::vector<Target> rwkv7_decode_targets() {
  return {target<rwkv7_decode::decode>("jax_rwkv_rwkv7_decode")};
}

}  // namespace jax_rwkv
