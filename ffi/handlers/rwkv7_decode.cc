// The handler of RWKV-7's decoding step. jax_rwkv/ops/rwkv7_decode/cuda.py is its caller.
#include <vector>

#include "handlers/call.h"
#include "kernels/rwkv7_decode/launch.h"

namespace jax_rwkv {
namespace rwkv7_decode {
namespace {

// With more rows, reading the whole value matrix once costs less than each row's part of it.
constexpr int kMostSparseRows = 4;

// The order of a block's mixes, and of its projections; the last four go through a low rank.
enum Projection { kReceptance, kKey, kValue, kDecay, kRate, kGate, kBlend, kProjections };
static_assert(kProjections == kMaxMixes && kProjections == kMaxProducts);
constexpr Activation kLowRankActivations[] = {Activation::kTanh, Activation::kNone,
                                              Activation::kSigmoid, Activation::kNone};

struct Norm {
  const void *scale, *bias, *shares[kMaxMixes];
};

struct Block {
  float *time_shift, *wkv, *channel_shift;
  Norm time_norm, channel_norm;
  HeadsCall heads;  // Its parameters.
  Matrix down[kProjections], up[kProjections], output, key, value;
};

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
    if (!call_.ok()) return;
    for (const Block& block : blocks) {
      time_mix(block, &block == &blocks.front());
      channel_mix(block);
    }
    add_and_mix({}, nullptr, 0, nullptr, false);
  }

 private:
  void take_shared(int first_state, int first_vector) {
    rows_ = call_.size("x's rows", call_.peek(0), -2);
    width_ = call_.size("x's width", call_.peek(0), -1);
    pool_ = call_.size("the pool", call_.peek(first_state), -2);
    hidden_ = call_.size("the hidden width", call_.peek_result(3), -1);
    call_.require(rows_ <= kMaxRows, "x must have at most ", kMaxRows, " rows; got ", rows_);
    call_.require(width_ <= kMaxWidth && width_ % kHeadSize == 0,
                  "the width must be a multiple of ", kHeadSize, " up to ", kMaxWidth, "; got ",
                  width_);
    call_.require(hidden_ <= kMaxHidden, "the hidden width is over ", kMaxHidden);
    type_ = call_.peek(first_vector).element_type();
    dtype_ = call_.dtype("the parameters", type_);
    call_.require(dtype_ != DType::kFloat32, "the parameters must have 16 bits");
    norm_epsilon_ = call_.attribute<float>("norm_epsilon");
    head_epsilon_ = call_.attribute<float>("head_epsilon");

    const int64_t size = rows_ * width_;
    x_ = call_.operand<float>("x", {ffi::F32, size});
    slots_ = {pool_, call_.operand<int32_t>("slots", {ffi::S32, rows_, 4}), nullptr, 1};
    slots_.reset = call_.operand<uint8_t>("reset", Expected{ffi::PRED, rows_, 1}.optional());
    new_x_ = call_.result<float>("new x", {ffi::F32, size});
    mixes_ = call_.result<uint16_t>("mixes", {ffi::U16, (kMaxMixes + 4) * size});
    projections_ = call_.result<uint16_t>("projections", {ffi::U16, (kProjections + 1) * size});
    hidden_values_ = call_.result<uint16_t>("hidden", {ffi::U16, rows_ * hidden_});
    partial_sums_ = call_.result<float>("partial sums", {ffi::F32, kMaxSplits * size});
    terms_ = call_.result<mm8::RowTerms>("terms", {ffi::F32, 3 * rows_ * kMaxParts * 4});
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

  uint16_t* plane(uint16_t* planes, int index) const { return planes + index * rows_ * width_; }

  // Its writer leaves a part of the terms for each `part_size` inputs.
  Input input_of(const Matrix& matrix, uint16_t* x, int terms, int part_size) const {
    mm8::RowTerms* own = matrix.ry ? terms_ + terms * rows_ * kMaxParts : nullptr;
    return {x, own, matrix.my, matrix.ry, (matrix.inputs + part_size - 1) / part_size};
  }

  void time_mix(const Block& block, bool is_first) {
    Input mixes[kMaxMixes];
    for (int i = 0; i < kMaxMixes; ++i) {
      mixes[i] = input_of(block.down[i], plane(mixes_, i), i, kMixPartChannels);
    }
    add_and_mix(block.time_norm, block.time_shift, kMaxMixes, mixes, is_first);

    uint16_t* const v_first = plane(projections_, kProjections);
    void* projected[kProjections] = {};
    ProductsCall down{dtype_, static_cast<int>(rows_)}, up = down;
    for (int i = 0; i < (is_first ? kBlend : kProjections); ++i) {
      projected[i] = is_first && i == kValue ? v_first : plane(projections_, i);
      Product& product = down.products[down.count++];
      product = {mixes[i], block.down[i], Activation::kNone, {projected[i]}};
      if (i < kDecay) continue;
      product.activation = kLowRankActivations[i - kDecay];
      product.output = {plane(mixes_, kMaxMixes + i - kDecay)};
      up.products[up.count++] = {product.output, block.up[i], Activation::kNone, {projected[i]}};
    }
    multiply(down);
    multiply(up);

    HeadsCall work = block.heads;
    work.dtype = dtype_, work.rows = rows_, work.width = width_, work.slots = slots_;
    work.r = projected[kReceptance], work.k = projected[kKey], work.v = projected[kValue];
    work.decay = projected[kDecay], work.rate = projected[kRate], work.gate = projected[kGate];
    work.blend = projected[kBlend], work.v_first = v_first;
    work.state = block.wkv, work.epsilon = head_epsilon_;
    work.output = input_of(block.output, mixes_, 0, kHeadSize);
    call_.enqueue([&](cudaStream_t stream) { return heads(work, stream); });
    multiply_into_sums(work.output, block.output);
  }

  void channel_mix(const Block& block) {
    const Input mixed = input_of(block.key, mixes_, 0, kMixPartChannels);
    add_and_mix(block.channel_norm, block.channel_shift, 1, &mixed, false);
    const Input hidden = input_of(block.value, hidden_values_, 1, kStripColumns);
    multiply({dtype_,
              static_cast<int>(rows_),
              1,
              {{mixed, block.key, Activation::kSquaredRelu, hidden}}});
    if (rows_ > kMostSparseRows) return multiply_into_sums(hidden, block.value);
    const SparseCall work{dtype_, static_cast<int>(rows_), hidden, block.value, partial_sums_};
    call_.enqueue([&](cudaStream_t stream) { return sparse_product(work, stream); });
    splits_ = kMaxSplits;
  }

  void add_and_mix(const Norm& norm, float* carried, int count, const Input* outputs,
                   bool is_first) {
    MixCall work{dtype_, static_cast<int>(rows_), static_cast<int>(width_), splits_, count, slots_};
    work.x = is_first ? x_ : new_x_, work.partial_sums = partial_sums_, work.new_x = new_x_;
    work.carried = carried, work.epsilon = norm_epsilon_;
    work.scale = norm.scale, work.bias = norm.bias;
    std::copy_n(norm.shares, count, work.shares);
    std::copy_n(outputs, count, work.outputs);
    call_.enqueue([&](cudaStream_t stream) { return mix(work, is_first, stream); });
  }

  void multiply(ProductsCall work) {
    work.splits = work.partial_sums ? splits_ : 1;
    call_.enqueue([&](cudaStream_t stream) { return products(work, stream); });
  }

  // The next `add_and_mix` adds them to x.
  void multiply_into_sums(const Input& input, const Matrix& matrix) {
    call_.enqueue([&](cudaStream_t) { return choose_splits(matrix, splits_); });
    multiply({dtype_, static_cast<int>(rows_), 1, {{input, matrix}}, partial_sums_});
  }

  Call& call_;
  bool quantized_;
  int64_t rows_, width_, hidden_, pool_;
  int splits_ = 0;
  ffi::DataType type_;
  DType dtype_;
  float norm_epsilon_, head_epsilon_;
  StateSlots slots_;
  const float* x_;
  float *new_x_, *partial_sums_;
  uint16_t *mixes_, *projections_, *hidden_values_;
  mm8::RowTerms* terms_;
};

void step(Call& call) { Step(call).run(); }

}  // namespace
}  // namespace rwkv7_decode

std::vector<Target> rwkv7_decode_targets() {
  return {target<rwkv7_decode::step>("jax_rwkv_rwkv7_decode")};
}

}  // namespace jax_rwkv
