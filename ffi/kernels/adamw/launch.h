// AdamW and the gradients' norm, on many arrays in one launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/dtypes.h"

namespace jax_rwkv::adamw {

constexpr int kMaxArrays = 64;  // Of one launch, whose arguments hold the pointers.
constexpr int kRun = 8192;      // Elements of one block.

struct Gradients {
  void add(const void* array, int64_t size) {
    arrays[count] = array;
    sizes[count] = size;
    first_block[count + 1] = first_block[count] + (size + kRun - 1) / kRun;
    ++count;
  }

  int blocks() const { return first_block[count]; }

  DType dtype;
  int count;
  const void* arrays[kMaxArrays];
  int64_t sizes[kMaxArrays];
  int first_block[kMaxArrays + 1];
};

// What changes from step to step, on the device. `Step` in ops/adamw/reference.py explains it.
struct Step {
  float is_taken, gradient_scale, first_correction, second_correction, rate;
};

struct Settings {
  float first_decay, first_gain, second_decay, second_gain, epsilon, weight_decay, rate_multiplier;
};

// What holds the part of a float32 value that a 16-bit one lacks.
enum class Rest { kNone, kRemainder, kLowBits };

// All arrays change in place.
struct UpdateCall {
  Gradients gradients;  // Float32, or of `dtype`.
  const Step* step;
  Settings settings;
  DType dtype;  // Of the values.
  Rest rest;
  float *firsts[kMaxArrays], *seconds[kMaxArrays];
  void *values[kMaxArrays], *rests[kMaxArrays];
};

// Gives a sum for each block.
cudaError_t sum_squares(const Gradients& gradients, float* sums, cudaStream_t stream);
cudaError_t update(const UpdateCall& call, cudaStream_t stream);

}  // namespace jax_rwkv::adamw
