// Fibers, and the loop that runs them.
#include <sys/mman.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "emulator.h"

// Saves the callee-saved registers and changes stacks. swapcontext would add a system call to each switch.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulator {

Thread* current;
dim3 block_size, grid_size;

namespace {

constexpr int kMaxCluster = 2, kMaxThreads = 1024, kMaxSharedBytes = 227 * 1024;
constexpr size_t kStackBytes = 128 * 1024 + 64 * 17;  // Off a power of two, or all stacks share cache sets.

alignas(1024) char shared_memory[kMaxCluster][kMaxSharedBytes];
ThreadQueues thread_queues[kMaxCluster * kMaxThreads];
std::vector<Block> blocks;
Rendezvous cluster_rendezvous;
const std::function<void()>* running_kernel;
void* scheduler_stack;
const char* failure;
int64_t launches;

void yield() { switch_stack(&current->stack_pointer, scheduler_stack); }

void release_if_complete(Rendezvous& rendezvous) {
  if (rendezvous.arrived == rendezvous.members) rendezvous.arrived = 0, ++rendezvous.generation;
}

[[noreturn]] void thread_main() {
  (*running_kernel)();
  current->queues->copies.clear(), current->queues->stores.clear();
  current->finished = true;
  for (Rendezvous* left : {&current->warp->rendezvous, &current->block->rendezvous, &cluster_rendezvous}) {
    --left->members;
    release_if_complete(*left);
  }
  yield();
  __builtin_unreachable();
}

void* fresh_stack(int thread) {
  static char* stacks =
      static_cast<char*>(mmap(nullptr, kMaxCluster * kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  void** top = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes);
  top[-2] = reinterpret_cast<void*>(thread_main);
  return top - 8;
}

// Runs each warp as far as it can go before the next, which is the schedule that exposes a missing barrier.
void run_to_completion(std::vector<Thread>& threads, bool backwards) {
  const int warps = (threads.size() + 31) / 32;
  for (size_t unfinished = threads.size(); unfinished > 0;) {
    bool any_ran = false;
    for (int turn = 0; turn < warps; ++turn) {
      const size_t first = 32 * (backwards ? warps - 1 - turn : turn);
      for (bool ran = true; ran;) {
        ran = false;
        for (size_t t = first; t < std::min(first + 32, threads.size()); ++t) {
          current = &threads[t];
          if (current->finished || (current->watched && *current->watched == current->watched_value)) continue;
          switch_stack(&scheduler_stack, current->stack_pointer);
          if (failure) return;
          unfinished -= current->finished;
          any_ran = ran = true;
        }
      }
    }
    if (!any_ran) return void(failure = "deadlock");
  }
}

void run_cluster(const fastops::LaunchShape& shape, unsigned first_block) {
  const int per_block = shape.threads * shape.thread_rows, count = per_block * shape.cluster;
  std::vector<Warp> warps((count + 31) / 32);
  std::vector<Thread> threads(count);
  blocks.clear();
  for (int rank = 0; rank < shape.cluster; ++rank) {
    std::memset(shared_memory[rank], 0xff, shape.shared_bytes);  // NaN in every float type
    blocks.push_back({{first_block + rank}, {per_block}, shared_memory[rank], shape.shared_bytes});
  }
  cluster_rendezvous = {count};
  for (int t = 0; t < count; ++t) {
    const unsigned in_block = t % per_block;
    threads[t] = {{in_block % shape.threads, in_block / shape.threads},
                  t % 32,
                  &warps[t / 32],
                  &blocks[t / per_block],
                  &thread_queues[t],
                  fresh_stack(t)};
    ++warps[t / 32].rendezvous.members;
  }
  run_to_completion(threads, first_block / shape.cluster % 2);
}

}  // namespace

void run(const fastops::LaunchShape& shape, const std::function<void()>& kernel) {
  const int threads = shape.threads * shape.thread_rows;
  if (threads < 1 || threads > kMaxThreads || shape.shared_bytes > kMaxSharedBytes || shape.blocks % shape.cluster) {
    throw std::runtime_error("emulator: invalid launch configuration");
  }
  ++launches;
  running_kernel = &kernel;
  block_size = {unsigned(shape.threads), unsigned(shape.thread_rows), 1};
  grid_size = {unsigned(shape.blocks), 1, 1};
  failure = nullptr;
  for (int64_t block = 0; block < shape.blocks && !failure; block += shape.cluster) run_cluster(shape, block);
  if (!failure) return;
  for (ThreadQueues& queues : thread_queues) queues = {};
  throw std::runtime_error(std::string("emulator: ") + failure);
}

void fail(const char* reason) {
  failure = reason;
  yield();
  __builtin_unreachable();
}

void sleep_until_changed(const uint64_t& word) {
  current->watched = &word;
  current->watched_value = word;
  yield();
  current->watched = nullptr;
}

void sync(Rendezvous& rendezvous) {
  if (++rendezvous.arrived < rendezvous.members) return sleep_until_changed(rendezvous.generation);
  release_if_complete(rendezvous);
}

void arrive(Rendezvous& rendezvous) {
  ++rendezvous.arrived;
  release_if_complete(rendezvous);
}

void sync_cluster() { sync(cluster_rendezvous); }

Block& block_of_cluster(int rank) {
  if (rank >= int(blocks.size())) fail("no such block in the cluster");
  if (blocks[rank].rendezvous.members == 0) fail("access to a block that has exited");
  return blocks[rank];
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) int64_t emulator_launches() { return emulator::launches; }
