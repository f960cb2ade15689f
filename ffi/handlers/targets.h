// The FFI handlers, each with the name that Python calls it by.
#pragma once

#include <vector>

namespace jax_rwkv {

struct Target {
  const char* name;
  void* handler;  // An XLA_FFI_Handler.
};

std::vector<Target> wkv7_targets();

inline std::vector<Target> all_targets() { return wkv7_targets(); }

}  // namespace jax_rwkv
