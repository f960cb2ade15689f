// Starts a step's kernels in order, and lays out what each hands the next.
#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/common/vectors.cuh"
#include "kernels/rwkv7_decode/chain.h"

namespace jax_rwkv::rwkv7_decode {
namespace {

// With more rows, reading the whole value matrix once costs less than each row's part of it.
constexpr int kMostSparseRows = 4;
constexpr int kMostRowsOfWarps = 16;  // Up to here, mma.sync keeps up with the memory.

constexpr Activation kLowRankActivations[] = {Activation::kTanh, Activation::kNone,
                                              Activation::kSigmoid, Activation::kNone};

class Chain {
 public:
  Chain(const StepCall& call, const Device& device, bool is_quantized, cudaStream_t stream)
      : call_(call),
        device_(device),
        on_warpgroups_(!is_quantized &&
                       call.rows > (device.is_hopper() ? kMostRowsOfWarps : kMaxPortableRows)),
        stream_(stream) {}

  cudaError_t run(const std::vector<Block>& blocks) {
    for (const Block& block : blocks) {
      time_mix(block, &block == &blocks.front());
      channel_mix(block);
    }
    add_and_mix({}, nullptr, 0, nullptr, false);
    return status_;
  }

 private:
  uint16_t* plane(uint16_t* planes, int index) const {
    return planes + index * call_.rows * call_.width;
  }

  // Its writer leaves a part of the terms for each `part_size` inputs.
  Input input_of(const Matrix& matrix, uint16_t* x, int terms, int part_size) const {
    mm8::RowTerms* own = matrix.ry ? call_.terms + terms * call_.rows * kMaxParts : nullptr;
    return {x, own, matrix.my, matrix.ry, (matrix.inputs + part_size - 1) / part_size};
  }

  // It saves a kernel, if each head of each row has a multiprocessor, and room beside a product.
  bool can_heads_finish_paths(const Block& block) const {
    static_assert(kPaths * kPathSplits <= kMaxSplits);
    return !on_warpgroups_ && call_.rows * call_.width / kHeadSize <= device_.multiprocessors &&
           paths_fit(block.up + kDecay, device_.shared_bytes_per_block - kRingBytes);
  }

  void time_mix(const Block& block, bool is_first) {
    Input mixes[kMaxMixes];
    for (int i = 0; i < kMaxMixes; ++i) {
      mixes[i] = input_of(block.down[i], plane(call_.mixes, i), i, kMixPartChannels);
    }
    // The value's mix serves the blend too, unless it is scaled for 8 bits.
    const bool is_scaled = mixes[kValue].ry;
    if (!is_scaled) mixes[kBlend] = mixes[kValue];
    add_and_mix(block.time_norm, block.time_shift, kBlend + is_scaled, mixes, is_first);

    uint16_t* const v_first = plane(call_.projections, kProjections);
    HeadsCall work = block.heads;
    work.dtype = call_.dtype, work.rows = call_.rows, work.width = call_.width;
    work.slots = call_.slots, work.v_first = is_first ? nullptr : v_first;
    const bool heads_finish_paths = can_heads_finish_paths(block);
    ProductsCall down{call_.dtype, call_.rows}, up = down;
    for (int i = 0; i < (is_first ? kBlend : kProjections); ++i) {
      void* const projected = is_first && i == kValue ? v_first : plane(call_.projections, i);
      work.projected[i] = projected;
      Product& product = down.products[down.count++];
      product = {mixes[i], block.down[i], Activation::kNone, {projected}};
      if (i < kDecay) continue;
      const int path = i - kDecay;
      product.activation = kLowRankActivations[path];
      // Half a strip ends early, which hides its activation.
      if (on_warpgroups_ && product.activation != Activation::kNone) product.strip_columns /= 2;
      if (heads_finish_paths) {
        float* const sums = call_.partial_sums + path * kPathSplits * call_.rows * call_.width;
        product.partial_sums = sums, product.splits = kPathSplits;
        work.paths[path] = {sums, product.activation, block.up[i]};
      } else {
        product.output = {plane(call_.mixes, kMaxMixes + path)};
        up.products[up.count++] = {product.output, block.up[i], Activation::kNone, {projected}};
      }
    }
    multiply(down);
    if (up.count) multiply(up);

    work.state = block.wkv, work.epsilon = call_.head_epsilon;
    work.output = input_of(block.output, call_.mixes, 0, kHeadSize);
    if (!status_) status_ = heads(work, stream_);
    multiply_into_sums(work.output, block.output);
  }

  void channel_mix(const Block& block) {
    const Input mixed = input_of(block.key, call_.mixes, 0, kMixPartChannels);
    add_and_mix(block.channel_norm, block.channel_shift, 1, &mixed, false);
    const Input hidden = input_of(block.value, call_.hidden, 1, kStripColumns);
    ProductsCall key{
        call_.dtype, call_.rows, 1, {{mixed, block.key, Activation::kSquaredRelu, hidden}}};
    if (call_.rows <= kMostSparseRows && block.value.mx) key.sparse = block.value;
    multiply(key);
    if (call_.rows > kMostSparseRows) return multiply_into_sums(hidden, block.value);
    const SparseCall work{call_.dtype, call_.rows, hidden, block.value, call_.partial_sums};
    if (!status_) status_ = sparse_product(work, stream_);
    splits_ = kMaxSplits;
  }

  void add_and_mix(const Norm& norm, float* carried, int count, const Input* outputs,
                   bool is_first) {
    MixCall work{call_.dtype, call_.rows, call_.width, splits_, count, call_.slots};
    work.x = x_, work.partial_sums = call_.partial_sums;
    x_ = work.new_x = count > 1 ? call_.x_between : call_.new_x;
    work.carried = carried, work.epsilon = call_.norm_epsilon;
    work.on_warpgroups = on_warpgroups_;
    work.scale = norm.scale, work.bias = norm.bias;
    std::copy_n(norm.shares, count, work.shares);
    std::copy_n(outputs, count, work.outputs);
    if (!status_) status_ = mix(work, is_first, stream_);
  }

  void multiply(const ProductsCall& work) {
    if (!status_) status_ = (on_warpgroups_ ? products_on_warpgroups : products)(work, stream_);
  }

  // The next `add_and_mix` adds them to x.
  void multiply_into_sums(const Input& input, const Matrix& matrix) {
    // About one block for each multiprocessor.
    const int most = std::min(kMaxSplits, ceil_div(matrix.inputs, kTileInputs));
    splits_ =
        std::clamp(device_.multiprocessors / ceil_div(matrix.outputs, kStripColumns), 1, most);
    const Product product{input, matrix, Activation::kNone, {}, call_.partial_sums, splits_};
    multiply({call_.dtype, call_.rows, 1, {product}});
  }

  const StepCall& call_;
  const Device device_;
  const bool on_warpgroups_;
  const cudaStream_t stream_;
  cudaError_t status_ = cudaSuccess;
  const float* x_ = call_.x;
  int splits_ = 0;
};

}  // namespace

cudaError_t step(const StepCall& call, const std::vector<Block>& blocks, cudaStream_t stream) {
  Device device;
  if (const cudaError_t status = query(device)) return status;
  return Chain(call, device, blocks.front().key.mx, stream).run(blocks);
}

}  // namespace jax_rwkv::rwkv7_decode
