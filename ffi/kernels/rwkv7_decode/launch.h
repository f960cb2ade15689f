// One token of a few rows through RWKV-7's blocks, as host code sees it.
//
// A block is eight kernels, each of which starts while the one before it runs:
//
//     mix -> products -> products -> heads -> products -> mix -> products -> products
//            r, k, v,    low-rank             output             key         value
//            low-rank    second halves
//
// Weights depend on no earlier kernel, so a product fetches them during the small kernels before
// it, and memory stays busy. Every kernel waits for its predecessor before it writes anything.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"
#include "kernels/common/slots.h"
#include "kernels/mm8/launch.h"

namespace jax_rwkv::rwkv7_decode {

constexpr int kMaxRows = 64, kMaxWidth = 4096, kMaxHidden = 16384, kHeadSize = 64;
constexpr int kStripColumns = 128, kMaxSplits = 8;
constexpr int kMaxParts = kMaxHidden / kStripColumns;  // Of a row's terms.

// [inputs, outputs], in the activations' type or, with mx, in mm8's format.
struct Matrix {
  const void* values;
  const float *mx, *rx, *my, *ry;
  int inputs, outputs;
};

// A product's input, as the kernel before it leaves it. For 8 bits, x is bfloat16 and scaled by ry.
struct Input {
  void* x;               // [rows, inputs]
  mm8::RowTerms* terms;  // [rows, kMaxParts], of which `parts` are written. Only for 8 bits.
  const float *my, *ry;  // Null for 16 bits.
  int parts;
};

enum class Activation { kNone, kTanh, kSigmoid, kSquaredRelu };

struct Product {
  Input input;
  Matrix matrix;
  Activation activation;
  Input output;
};

constexpr int kMaxProducts = 7;

struct ProductsCall {
  DType dtype;
  int rows, count;
  Product products[kMaxProducts];
  // With this, there is one product. It is left as sums over `splits` stretches of its inputs.
  float* partial_sums;  // [splits, rows, outputs]
  int splits;
};

// As a single product that is left as kMaxSplits partial sums.
struct SparseCall {
  DType dtype;
  int rows;
  Input input;
  Matrix matrix;
  float* partial_sums;
};

constexpr int kMaxMixes = 7, kMixPartChannels = 256;

// Adds a product's partial sums to x, then normalises it and mixes it with the token before.
struct MixCall {
  DType dtype;
  int rows, width, splits, count;  // With a count of 0, it only adds.
  StateSlots slots;
  const float *x, *partial_sums;
  float* new_x;    // May be x.
  float* carried;  // [pool, width], replaced in place.
  float epsilon;
  const void *scale, *bias, *shares[kMaxMixes];
  Input outputs[kMaxMixes];
};

// From the projections to the input of the output matrix: the gates, WKV-7, the norm and the bonus.
struct HeadsCall {
  DType dtype;
  int rows, width;
  StateSlots slots;
  const void *r, *k, *v, *decay, *rate, *gate;
  const void *v_first, *blend;  // Null in the first block.
  const void *w0, *a0, *v0, *k_k, *k_a, *r_k, *scale, *bias;
  float* state;  // [pool, heads, key, value], replaced in place.
  float epsilon;
  Input output;
};

cudaError_t products(const ProductsCall& call, cudaStream_t stream);
cudaError_t sparse_product(const SparseCall& call, cudaStream_t stream);
// The first kernel of a chain may not start early: what runs before it could be writing anything.
cudaError_t mix(const MixCall& call, bool is_first, cudaStream_t stream);
cudaError_t heads(const HeadsCall& call, cudaStream_t stream);

// Into how many stretches to cut a matrix's inputs, for about one block on each multiprocessor.
cudaError_t choose_splits(const Matrix& matrix, int& splits);

}  // namespace jax_rwkv::rwkv7_decode
