// The kernels of a decoding step, as host code sees them. chain.h has their order.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/dtypes.h"
#include "kernels/common/slots.h"
#include "kernels/mm8/launch.h"

namespace jax_rwkv::rwkv7_decode {

constexpr int kMaxRows = 256, kMaxPortableRows = 64;  // More take Hopper, and 16-bit matrices.
constexpr int kMaxWidth = 4096, kMaxHidden = 16384, kHeadSize = 64;
constexpr int kStripColumns = 128, kTileInputs = 64, kMaxSplits = 8;
constexpr int kRingBytes = 96 * 1024;                  // A product's shared memory.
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
  // With this, it is left as sums over `splits` stretches of its inputs, and not activated.
  void* partial_sums = nullptr;  // [splits, rows, outputs]
  int splits = 1;
  int strip_columns = kStripColumns;  // On warpgroups it may be half that.
};

constexpr int kMaxProducts = 7;

struct ProductsCall {
  DType dtype;
  int rows, count;
  Product products[kMaxProducts];
  Matrix sparse;  // If a sparse product of 8 bits comes next, its matrix.
};

// As a single product that is left as kMaxSplits partial sums.
struct SparseCall {
  DType dtype;
  int rows;
  Input input;
  Matrix matrix;
  float* partial_sums;
};

constexpr int kMaxMixes = 7, kMaxQuantizedMixes = 3, kMixPartChannels = 256;

// Adds a product's partial sums to x, then normalises it and mixes it with the token before.
struct MixCall {
  DType dtype;
  int rows, width, splits, count;  // With a count of 0, it only adds.
  StateSlots slots;
  const float* x;
  const void* partial_sums;
  float* new_x;    // May be x if there is at most one mix.
  float* carried;  // [pool, width], replaced in place.
  float epsilon;
  const void *scale, *bias, *shares[kMaxMixes];
  Input outputs[kMaxMixes];
  bool on_warpgroups;  // Whether the products are. Their partial sums are then of `dtype`.
};

// The order of a block's mixes, and of its projections; the last four go through a low rank.
enum Projection { kReceptance, kKey, kValue, kDecay, kRate, kGate, kBlend, kProjections };
static_assert(kProjections == kMaxMixes && kProjections == kMaxProducts);

constexpr int kPaths = kProjections - kDecay, kPathSplits = 2, kMaxPathRank = 512;

// A low-rank path after its first product. With few rows, `heads` does the rest itself.
struct Path {
  const float* partial_sums;  // [kPathSplits, rows, rank]
  Activation activation;
  Matrix up;
};

// From the projections to the input of the output matrix: the gates, WKV-7, the norm and the bonus.
struct HeadsCall {
  DType dtype;
  int rows, width;
  StateSlots slots;
  const void* projected[kProjections];  // The last four unless there are `paths`.
  Path paths[kPaths];
  const void* v_first;  // Null in the first block, which has no blend.
  const void *w0, *a0, *v0, *k_k, *k_a, *r_k, *scale, *bias;
  float* state;  // [pool, heads, key, value], replaced in place.
  float epsilon;
  Input output;
};

cudaError_t products(const ProductsCall& call, cudaStream_t stream);
// For 16-bit matrices on Hopper.
cudaError_t products_on_warpgroups(const ProductsCall& call, cudaStream_t stream);
cudaError_t sparse_product(const SparseCall& call, cudaStream_t stream);
// The first kernel of a chain may not start early: what runs before it could be writing anything.
cudaError_t mix(const MixCall& call, bool is_first, cudaStream_t stream);
cudaError_t heads(const HeadsCall& call, cudaStream_t stream);
// Whether `heads` can finish paths through these matrices in so much shared memory.
bool paths_fit(const Matrix* up, int bytes);

}  // namespace jax_rwkv::rwkv7_decode
