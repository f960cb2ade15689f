// Which of a chunk's tokens count, and where its documents start.
#pragma once

#include "kernels/common/flags.h"
#include "kernels/common/fragments.cuh"

namespace jax_rwkv {

static_assert(kChunkTokens == kFragmentSize);

// Sets of a chunk's tokens, a bit for each. Tokens past the sequence's end are padding.
struct ChunkFlags {
  __device__ bool any() const { return bits != 0; }
  __device__ uint32_t real() const { return ~bits & 0xffff; }
  __device__ uint32_t resets() const { return bits >> 16; }

  // The tokens that read the state on entry, and those that write the state on exit.
  __device__ uint32_t first_document() const { return real() & ~resets() & (resets() - 1); }
  __device__ uint32_t last_document() const { return real() & (~0u << (31 - __clz(resets() | 1))); }

  __device__ Fragment same_document() const {
    const auto document = [this](int token) { return __popc(resets() & ((2u << token) - 1)); };
    return mask_where([&](int t, int s) { return document(t) == document(s); });
  }

  uint32_t bits;
};

// `word` is the chunk's own, or null. A chunk outside the sequence is all padding.
__device__ inline ChunkFlags chunk_flags(const uint32_t* word, int chunk, int time) {
  const int remaining = chunk < 0 ? 0 : min(max(time - chunk * kChunkTokens, 0), kChunkTokens);
  const uint32_t given = word && remaining > 0 ? __ldg(word) : 0;
  return {given | (0xffffu << remaining & 0xffffu)};
}

}  // namespace jax_rwkv
