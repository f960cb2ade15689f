// Masks and resets arrive packed, a word for each chunk of tokens.
#pragma once

namespace jax_rwkv {

// Bit i of a word: token i is padding. Bit 16 + i: the state is reset before token i.
constexpr int kChunkTokens = 16;

}  // namespace jax_rwkv
