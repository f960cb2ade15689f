// The kernels that fuse the small steps of an RWKV-7 block, as host code sees them.
// jax_rwkv/ops/rwkv7_block/reference.py defines the results.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::rwkv7_block {

constexpr int kMaxMixes = 6, kMaxHeadSize = 128, kMaxProducts = 4;

// A norm takes one block for a whole token, so the wider it is, the more channels a thread holds.
constexpr int kMaxNormThreads = 512;
constexpr int norm_channels_per_thread(int channels) {
  return channels <= 8 * kMaxNormThreads ? 8 : 16;
}

// Activations are [rows, time, channels]. A block walks along a stretch of one row's tokens.
struct Extent {
  int rows, time, channels;
  int stretches;           // Per row.
  int rows_per_parameter;  // Parameters are [rows / rows_per_parameter, channels].
  DType dtype;
  DType parameter_dtype;  // mix_backward takes only float32.
};

// A backward pass leaves each parameter's gradient in parts: [rows, stretches, parameters,
// channels].
using PartialSums = float*;

// What both passes of a mix take.
struct MixCall {
  Extent extent;
  int mixes;                 // 1, 3 or kMaxMixes.
  const float* carried;      // [rows, channels]
  const bool *mask, *reset;  // [rows, time], or null.
  // The norm's scale and bias, then the shares. Those past `mixes` are read too, and not used.
  const void* parameters[2 + kMaxMixes];
};

// The residual stream, or its cotangent, as the sum of two parts.
struct Stream {
  void* coarse;  // Always bfloat16.
  void* rest;
};

// The results, or their cotangents.
struct MixResults {
  float* carried;
  Stream stream;   // Split anew. Or null.
  void* standard;  // The stream at mean 0 and variance 1. Or null.
  void* mixed[kMaxMixes];
};

// What the backward pass has in place of the stream.
struct MixRecord {
  const void* standard;
  const float* factors;  // [rows, time]: the reciprocal of each token's standard deviation.
};

struct MixGradients {
  Stream stream;
  float* carried;
  PartialSums parameters;
};

// `factors` is null for inference.
cudaError_t mix_forward(const MixCall& call, const Stream& given, float eps,
                        const MixResults& results, float* factors, cudaStream_t stream);
cudaError_t mix_backward(const MixCall& call, const MixRecord& record, const MixResults& cotangents,
                         const MixGradients& gradients, cudaStream_t stream);

// The activations that WKV-7's inputs are made from, or their gradients.
struct GateActivations {
  void *r, *k, *v, *decay, *rate;
  void *v_first, *blend;  // Both null in the first block.
};

struct GateCall {
  Extent extent;
  int head_size;
  GateActivations in;
  const bool* mask;           // [rows, time, heads], or null.
  const void* parameters[6];  // w0, a0, v0, k_k, k_a and r_k.
};

struct GateResults {
  float* log_decay;
  void *k, *v, *a, *b;
  float* score;  // [rows, time, heads]
};

struct GateCotangents : GateResults {
  const void *r, *bonus_v;  // From the other uses of r and of the result v.
};

cudaError_t gates_forward(const GateCall& call, const GateResults& results, cudaStream_t stream);
cudaError_t gates_backward(const GateCall& call, const GateCotangents& cotangents,
                           const GateActivations& gradients, PartialSums parameters,
                           cudaStream_t stream);

struct OutputActivations {
  void *y, *v, *gate;
  float* score;  // [rows, time, heads]
};

struct OutputCall {
  Extent extent;
  int head_size;
  float eps;
  OutputActivations in;
  const void* parameters[2];  // The norm's scale and bias.
};

cudaError_t output_forward(const OutputCall& call, void* result, cudaStream_t stream);
cudaError_t output_backward(const OutputCall& call, const void* cotangent,
                            const OutputActivations& gradients, PartialSums parameters,
                            cudaStream_t stream);

// On Hopper, for bfloat16: the same with the gate as a product, and without `call.in.gate`.
// A block takes a strip of the channels. Each of its warps counts as one of a row's stretches.
constexpr int kFactoredHeadSize = 64, kFactoredStrip = 128, kFactoredWarps = 8;

struct GateFactors {
  int rank;                     // A multiple of 8.
  const void *hidden, *matrix;  // [rows, time, rank] and [rank, channels]
};

cudaError_t output_forward(const OutputCall& call, const GateFactors& factors, void* result,
                           cudaStream_t stream);
cudaError_t output_backward(const OutputCall& call, const GateFactors& factors,
                            const void* cotangent, const OutputActivations& gradients,
                            PartialSums parameters, cudaStream_t stream);

enum class Activation { kNone, kTanh, kSigmoid };

// y[rows, outputs] = activation(x[rows, inputs] times the matrix). `outputs` is a multiple of 8.
struct Product {
  int inputs, outputs;
  Activation activation;
  const void *x, *matrix;
  void* y;
};

struct ProductsCall {
  int rows, count;
  DType dtype;
  Product products[kMaxProducts];
};

cudaError_t products(const ProductsCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::rwkv7_block
