// The FFI handlers, each with the name that Python calls it by.
#pragma once

#include <vector>

namespace jax_rwkv {

struct Target {
  const char* name;
  void* handler;  // An XLA_FFI_Handler.
};

std::vector<Target> matrix_state_targets();
std::vector<Target> delta_rule_targets();
std::vector<Target> wkv4_targets();
std::vector<Target> mm8_targets();
std::vector<Target> mhc_targets();
std::vector<Target> rope_targets();
std::vector<Target> rwkv7_block_targets();
std::vector<Target> rwkv7_decode_targets();
std::vector<Target> squared_relu_targets();
std::vector<Target> training_targets();
std::vector<Target> generation_targets();

inline std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& family :
       {matrix_state_targets(), delta_rule_targets(), wkv4_targets(), mm8_targets(), mhc_targets(),
        rope_targets(), rwkv7_block_targets(), rwkv7_decode_targets(), squared_relu_targets(),
        training_targets(), generation_targets()}) {
    all.insert(all.end(), family.begin(), family.end());
  }
  return all;
}

}  // namespace jax_rwkv
