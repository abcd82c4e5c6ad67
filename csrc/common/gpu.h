// What a launcher knows about the place where it runs.
#pragma once

#include <stdexcept>
#include <string>

#include "common/environment.h"

namespace fastops {

struct Gpu {
  void* stream;
  int index;
  int capability;  // 10 * major + minor
  int multiprocessors;
  int shared_bytes;  // of one multiprocessor
};

// The implementations of a matrix-shaped op, from the most portable to the fastest.
enum class Path { simt, sm80, sm90 };

// The fastest path that the GPU has. FASTOPS_PATH forces a lower one, so that one card can test them all.
inline Path best_path(const Gpu& gpu) {
  const Path available = gpu.capability == 90 ? Path::sm90 : gpu.capability >= 80 ? Path::sm80 : Path::simt;
  thread_local EnvironmentVariable setting("FASTOPS_PATH");
  const std::string forced = setting.get();
  if (forced.empty() || forced == "sm90") return available;
  if (forced == "sm80") return available == Path::simt ? Path::simt : Path::sm80;
  if (forced == "simt") return Path::simt;
  throw std::invalid_argument("fastops: FASTOPS_PATH is '" + forced + "'; expected sm90, sm80 or simt");
}

}  // namespace fastops
