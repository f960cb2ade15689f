// Runs a kernel on the host: clusters of blocks one after another, and each thread as a fibre.
//
// A warp runs alone from one barrier to the next, and the order of warps flips from block to
// block, so a missing barrier usually shows. Shared memory starts as NaN, and so does the target of
// an asynchronous copy until the wait for it.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned kMostThreads = 1024;  // Of a cluster.
constexpr size_t kStackBytes = 128 * 1024;
constexpr int kPoison = 0xff;
constexpr std::align_val_t kBoxAlignment{1024};

// That of __builtin_setjmp: the frame, the place to resume and the stack. Unlike swapcontext,
// switching makes no system call.
using Context = void* [5];

#ifdef __x86_64__
// The portable form makes a call that never returns, after which the CPU mispredicts each return.
[[gnu::noipa, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rbp, (%0); mov %%rax, 8(%0); mov %%rsp, 16(%0);"
      "mov (%1), %%rbp; mov 16(%1), %%rsp; jmp *8(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "r12", "r13", "r14", "r15", "memory");
}
#else
[[gnu::noinline, gnu::no_sanitize_address]] void jump(Context to) { __builtin_longjmp(to, 1); }
[[gnu::noipa, gnu::no_sanitize_address]] void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}
#endif

struct Copy {
  void* shared;
  const void* global;
  int group;
};

enum class Waiting { kForWarp, kForTurn, kForBlock, kForCluster, kForLaunch };

struct Thread {
  Context context;
  Waiting waiting;
  WarpInstruction instruction;
  int open_group;
  std::vector<Copy> copies;  // Those in flight, the oldest first.
  std::unique_ptr<char[]> stack;
};

// XLA calls handlers from several host threads, which take turns.
std::mutex device;
Thread threads[kMostThreads];
unsigned started_threads;
Lane lanes[32];  // Of the warp that is running.
Context scheduler;
const std::function<void()>* running_kernel;

struct Block {
  dim3 index;
  Thread* threads;
  char* shared;
  struct {
    int arrived, phase;
  } groups[16];
};

std::vector<Block> cluster;
Block* block;       // That of the warp that is running.
bool is_advancing;  // Whether any warp has done more in this round than wait.

[[noreturn]] void fail(const char* fault) {
  std::fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, fault);
  std::abort();
}

// A lane hands over to the next, and the last to the scheduler.
inline void wait(Waiting reason) {
  Thread& thread = block->threads[threadIdx.x++];
  thread.waiting = reason;
  switch_context(thread.context, threadIdx.x % 32 ? (&thread + 1)->context : scheduler);
}

void thread_main() {
  switch_context(threads[started_threads].context, scheduler);
  for (;;) {
    (*running_kernel)();
    is_advancing = true;
    wait(Waiting::kForLaunch);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void start_thread() {
  ucontext_t start;
  getcontext(&start);
  // With equal sizes, the tops of all stacks would compete for the same few cache lines.
  start.uc_stack.ss_size = kStackBytes + started_threads % 64 * 576;
  threads[started_threads].stack.reset(new char[start.uc_stack.ss_size]);
  start.uc_stack.ss_sp = threads[started_threads].stack.get();
  makecontext(&start, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Runs a warp until it needs another.
void run_warp(unsigned first) {
  Thread* warp = &block->threads[first];
  blockIdx = block->index;
  for (;;) {
    threadIdx.x = first;
    switch_context(scheduler, warp->context);
    for (int i = 1; i < 32; ++i) {
      if (warp[i].waiting != warp->waiting || warp[i].instruction != warp->instruction) {
        threadIdx.x = first + i;
        fail("the lanes of a warp wait for different things");
      }
    }
    if (warp->waiting != Waiting::kForWarp) return;
    warp->instruction(lanes);
  }
}

// Lets `count` threads go on if all are at that barrier.
void open_barrier(Thread* first, unsigned count, Waiting barrier) {
  for (unsigned i = 0; i < count; i += 32) {
    if (first[i].waiting != barrier) return;
  }
  for (unsigned i = 0; i < count; i += 32) first[i].waiting = Waiting::kForTurn;
  is_advancing = true;
}

void run_cluster() {
  const unsigned size = blockDim.x, total = size * cluster.size();
  const bool backwards = (cluster[0].index.x / cluster.size() + cluster[0].index.y) % 2;
  for (is_advancing = true; std::exchange(is_advancing, false);) {
    for (unsigned i = 0; i < total; i += 32) {
      const unsigned first = backwards ? total - 32 - i : i;
      block = &cluster[first / size];
      if (threads[first].waiting == Waiting::kForTurn) run_warp(first % size);
    }
    for (const Block& each : cluster) open_barrier(each.threads, size, Waiting::kForBlock);
    open_barrier(threads, total, Waiting::kForCluster);
  }
  for (unsigned i = 0; i < total; i += 32) {
    if (threads[i].waiting != Waiting::kForLaunch) fail("warps wait for what cannot come");
  }
}

}  // namespace

void* shared_memory() { return block->shared; }
void sync_block() { is_advancing = true, wait(Waiting::kForBlock); }
void sync_cluster() { is_advancing = true, wait(Waiting::kForCluster); }

void sync_group(int barrier, int count) {
  auto& group = block->groups[barrier];
  const int phase = group.phase;
  __syncwarp();
  if (threadIdx.x % 32 == 0 && (group.arrived += 32) == count) group = {0, phase + 1};
  is_advancing = true;
  do wait(Waiting::kForTurn);
  while (group.phase == phase);
}

int block_in_cluster() { return block - cluster.data(); }
ptrdiff_t distance_to_block(int other) { return cluster.at(other).shared - block->shared; }

void wait_until(WarpInstruction holds, const Lane& lane) {
  is_advancing = true, wait(Waiting::kForTurn);  // Others get ahead wherever they can.
  while (!*with_warp(holds, lane)) wait(Waiting::kForTurn);
  is_advancing = true;
}

const uint32_t* with_warp(WarpInstruction instruction, const Lane& lane) {
  if (reinterpret_cast<uintptr_t>(lane.address) % 16) fail("a matrix row is misaligned");
  Lane& own = lanes[threadIdx.x % 32] = lane;
  block->threads[threadIdx.x].instruction = instruction;
  wait(Waiting::kForWarp);
  return own.out;
}

void start_copy(void* shared, const void* global) {
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global)) % 16) {
    fail("an asynchronous copy is misaligned");
  }
  std::memset(shared, kPoison, 16);
  Thread& thread = block->threads[threadIdx.x];
  thread.copies.push_back({shared, global, thread.open_group});
}

void commit_copies() { ++block->threads[threadIdx.x].open_group; }

void finish_copies(int pending_groups) {
  auto& copies = block->threads[threadIdx.x].copies;
  const int first_pending = block->threads[threadIdx.x].open_group - pending_groups;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < first_pending; ++copy) {
    copy->global ? std::memcpy(copy->shared, copy->global, 16) : std::memset(copy->shared, 0, 16);
  }
  copies.erase(copies.begin(), copy);
}

// An H100, unless the environment describes a smaller card.
int device_attribute(cudaDeviceAttr attribute) {
  const auto setting = [](const char* name, int otherwise) {
    const char* text = std::getenv(name);
    return text ? std::atoi(text) : otherwise;
  };
  if (attribute == cudaDevAttrMultiProcessorCount) return setting("EMULATOR_MULTIPROCESSORS", 132);
  const int block_kib = setting("EMULATOR_SHARED_KIB", 227);
  if (attribute == cudaDevAttrComputeCapabilityMajor) return block_kib == 227 ? 9 : 8;
  return 1024 * (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? block_kib : block_kib + 1);
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  const bool is_clustered =
      config.numAttrs && config.attrs->id == cudaLaunchAttributeClusterDimension;
  const unsigned size = config.blockDim.x,
                 blocks = is_clustered ? config.attrs->val.clusterDim.x : 1;
  const int shared_bytes = config.dynamicSmemBytes;
  if (config.gridDim.x == 0 || config.gridDim.y == 0 || config.gridDim.y > 65535 || size == 0 ||
      size % 32 || size * blocks > kMostThreads || config.gridDim.x % blocks ||
      shared_bytes > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
    return cudaErrorInvalidValue;
  }
  const std::lock_guard turn(device);
  for (; started_threads < size * blocks; ++started_threads) start_thread();
  cluster.resize(blocks);
  for (unsigned i = 0; i < blocks; ++i) {
    cluster[i] = {{}, threads + i * size, new (kBoxAlignment) char[(shared_bytes + 15) / 16 * 16]};
  }
  running_kernel = &kernel;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  for (size_t index = 0; index < size_t{gridDim.x} * gridDim.y;) {
    for (Block& each : cluster) {
      each.index = dim3(index % gridDim.x, index / gridDim.x), ++index;
      std::fill_n(each.shared, shared_bytes, kPoison);
    }
    for (unsigned i = 0; i < size * blocks; ++i) {
      threads[i].copies.clear();
      threads[i].open_group = 0;
      threads[i].instruction = nullptr;
      threads[i].waiting = Waiting::kForTurn;
    }
    run_cluster();
  }
  for (Block& each : cluster) operator delete[](each.shared, kBoxAlignment);
  return cudaSuccess;
}

}  // namespace emulator
