// Runs a kernel on the host: blocks one after another, and each of a block's threads as a fibre.
//
// A warp runs alone from one block barrier to the next, and the order of warps flips from block to
// block, so a missing barrier usually shows. Shared memory starts as NaN, and so does the target of
// an asynchronous copy until the wait for it.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 * 1024;
constexpr int kPoison = 0xff;

// Unlike swapcontext, this makes no system call.
using Context = void* [5];
[[gnu::noinline, gnu::no_sanitize_address]] void jump(Context to) { __builtin_longjmp(to, 1); }
[[gnu::noipa, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

struct Copy {
  void* shared;
  const void* global;
};

enum class Waiting { kForWarp, kForBlock, kForLaunch };

struct Thread {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Context context;
  Waiting waiting;
  WarpInstruction instruction;
  std::deque<std::vector<Copy>> copies;  // Committed groups, then the open one.
};

struct Block {
  std::deque<Thread> threads;
  std::vector<Lane> lanes;
  Context scheduler;
  const std::function<void()>* kernel;
  void* shared;
};

// XLA calls handlers from several host threads.
thread_local Block* block;

[[noreturn]] void fail(const char* fault) {
  std::fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, fault);
  std::abort();
}

void wait(Waiting reason) {
  Thread& thread = block->threads[threadIdx.x];
  thread.waiting = reason;
  switch_context(thread.context, block->scheduler);
}

void thread_main() {
  for (;;) {
    wait(Waiting::kForLaunch);
    (*block->kernel)();
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void add_thread() {
  threadIdx.x = block->threads.size();
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = block->threads.emplace_back().stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, thread_main, 0);
  if (!__builtin_setjmp(block->scheduler)) setcontext(&start);
}

// Runs a warp to its next block barrier. Returns false once it has left the kernel.
bool run_warp(unsigned first) {
  const Thread& leader = block->threads[first];
  for (;;) {
    for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
      Thread& thread = block->threads[threadIdx.x];
      switch_context(block->scheduler, thread.context);
      if (thread.waiting != leader.waiting || thread.instruction != leader.instruction) {
        fail("the lanes of a warp wait for different things");
      }
    }
    if (leader.waiting != Waiting::kForWarp) return leader.waiting == Waiting::kForBlock;
    leader.instruction(&block->lanes[first]);
  }
}

void run_block(unsigned warps) {
  for (unsigned at_barrier = warps; at_barrier;) {
    at_barrier = 0;
    for (unsigned i = 0; i < warps; ++i) {
      at_barrier += run_warp(32 * ((blockIdx.x + blockIdx.y) % 2 ? warps - 1 - i : i));
    }
    if (at_barrier % warps) fail("some warps left the kernel while others wait at a barrier");
  }
}

}  // namespace

void* shared_memory() { return block->shared; }
void sync_block() { wait(Waiting::kForBlock); }

const uint32_t* with_warp(WarpInstruction instruction, const Lane& lane) {
  if (reinterpret_cast<uintptr_t>(lane.address) % 16) fail("a matrix row is misaligned");
  Lane& own = block->lanes[threadIdx.x] = lane;
  block->threads[threadIdx.x].instruction = instruction;
  wait(Waiting::kForWarp);
  return own.out;
}

void start_copy(void* shared, const void* global) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % 16) {
    fail("an asynchronous copy is misaligned");
  }
  std::memset(shared, kPoison, 16);
  block->threads[threadIdx.x].copies.back().push_back({shared, global});
}

void commit_copies() { block->threads[threadIdx.x].copies.emplace_back(); }

void finish_copies(int pending_groups) {
  auto& groups = block->threads[threadIdx.x].copies;
  for (; static_cast<int>(groups.size()) > pending_groups + 1; groups.pop_front()) {
    for (const auto& [shared, global] : groups.front()) {
      global ? std::memcpy(shared, global, 16) : std::memset(shared, 0, 16);
    }
  }
}

// An H100, unless the environment describes a smaller card.
int device_attribute(cudaDeviceAttr attribute) {
  const auto setting = [](const char* name, int otherwise) {
    const char* text = std::getenv(name);
    return text ? std::atoi(text) : otherwise;
  };
  if (attribute == cudaDevAttrMultiProcessorCount) return setting("EMULATOR_MULTIPROCESSORS", 132);
  const int block_kib = setting("EMULATOR_SHARED_KIB", 227);
  return 1024 * (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? block_kib : block_kib + 1);
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const unsigned threads = config.blockDim.x;
  const int shared_bytes = config.dynamicSmemBytes;
  if (config.gridDim.x == 0 || config.gridDim.y == 0 || config.gridDim.y > 65535 || threads == 0 ||
      threads % 32 || threads > 1024 ||
      shared_bytes > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
    return cudaErrorInvalidValue;
  }
  thread_local Block own;
  block = &own;
  while (own.threads.size() < threads) add_thread();
  own.lanes.resize(threads);
  std::vector<uint4> shared((shared_bytes + 15) / 16);
  own.shared = shared.data();
  own.kernel = &kernel;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  for (size_t index = 0; index < size_t{gridDim.x} * gridDim.y; ++index) {
    blockIdx = dim3(index % gridDim.x, index / gridDim.x);
    std::fill_n(static_cast<char*>(own.shared), shared_bytes, kPoison);
    for (Thread& thread : own.threads) {
      thread.copies.assign(1, {});
      thread.instruction = nullptr;
    }
    run_block(threads / 32);
  }
  return cudaSuccess;
}

}  // namespace emulator
