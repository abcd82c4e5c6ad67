// Runs CUDA kernels on the CPU. Each thread is a fiber, and the clusters of a grid run one after another.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "common/launch_shape.h"

struct dim3 {
  unsigned x = 0, y = 0, z = 0;
};

namespace emulator {

// Asynchronous operations take effect as late as they may, so that a missing wait shows.
class AsyncQueue {
 public:
  void add(std::function<void()> operation) { open_.push_back(std::move(operation)); }
  void commit() { groups_.push_back(std::move(open_)), open_.clear(); }
  void clear() { open_.clear(), groups_.clear(); }
  void await(size_t pending) {
    for (; groups_.size() > pending; groups_.pop_front()) {
      for (const auto& operation : groups_.front()) operation();
    }
  }

 private:
  std::vector<std::function<void()>> open_;
  std::deque<std::vector<std::function<void()>>> groups_;
};

// Threads that have returned no longer count.
struct Rendezvous {
  int members = 0, arrived = 0;
  uint64_t generation = 0;
};

struct Warp {
  Rendezvous rendezvous;
  void* operands[32] = {};
  AsyncQueue wgmmas;
};

struct Block {
  dim3 index;
  Rendezvous rendezvous;
  char* shared;
  int shared_bytes;
  Rendezvous named[16] = {};
};

struct ThreadQueues {
  AsyncQueue copies, stores;
};

struct Thread {
  dim3 index;
  int lane;
  Warp* warp;
  Block* block;
  ThreadQueues* queues;
  void* stack_pointer;
  const uint64_t* watched;  // The thread sleeps for as long as this equals `watched_value`.
  uint64_t watched_value;
  bool finished;
};

extern Thread* current;
extern dim3 block_size, grid_size;

void run(const fastops::LaunchShape& shape, const std::function<void()>& kernel);

// Ends the launch, which then throws.
[[noreturn]] void fail(const char* reason);

void sleep_until_changed(const uint64_t& word);
void sync(Rendezvous& rendezvous);
void arrive(Rendezvous& rendezvous);
void sync_cluster();
Block& block_of_cluster(int rank);

// A warp-wide instruction: the last lane to arrive calls execute() with every lane's operands.
template <typename Operands, typename Execute>
void collective(Operands& mine, Execute&& execute) {
  Warp& warp = *current->warp;
  warp.operands[current->lane] = &mine;
  if (warp.rendezvous.members != 32) fail("a warp-wide instruction ran without all 32 lanes");
  if (warp.rendezvous.arrived == 31) execute(reinterpret_cast<Operands**>(warp.operands));
  sync(warp.rendezvous);
}

inline char* shared_pointer(uint32_t address, int bytes) {
  if (address % bytes || address + bytes > unsigned(current->block->shared_bytes)) fail("bad shared-memory address");
  return current->block->shared + address;
}

}  // namespace emulator
