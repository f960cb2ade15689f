// The emulator's stand-in for ffi/module.cc: the handlers, for ctypes.
#include "handlers/targets.h"

// Null past the last one.
extern "C" [[gnu::visibility("default")]] const jax_rwkv::Target* emulated_target(unsigned index) {
  static const auto targets = jax_rwkv::all_targets();
  return index < targets.size() ? &targets[index] : nullptr;
}
