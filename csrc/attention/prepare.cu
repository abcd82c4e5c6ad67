// Turns the caller's description of the sequences into the arrays that the kernels read. A bad boundary or length stops
// here, before anything is addressed by it.
#include "attention/attention.h"
#include "common/index.cuh"
#include "common/ptx/scalar.cuh"
#include "common/runtime/launch.cuh"

namespace fastops::attention {

constexpr int kThreads = 256;

// They start at zero, never fall, and stay within the rows. The last sequence gets the rows that are left.
FASTOPS_DEVICE void copy_boundary(int32_t* starts, Buffer given, int index, int packed, int rows) {
  const int64_t start = index < packed ? read_index(given, index) : rows;
  check_index(start, index == 0 ? 1 : rows + 1);
  if (index > 0) check_index(read_index(given, index - 1), start + 1);
  starts[index] = start;
}

__global__ void prepare_kernel(const Sequences s, const SequenceInputs inputs, uint32_t* next_item) {
  ptx::await_previous_kernel();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread == 0 && next_item) *next_item = 0;
  if (s.packed && thread <= s.packed) {
    copy_boundary(s.query_starts, inputs.query_starts, thread, s.packed, s.queries);
    copy_boundary(s.key_starts, inputs.key_starts, thread, s.packed, s.keys);
  }
  if (s.key_lengths && thread < s.batch) {
    const int64_t length = read_index(inputs.key_lengths, thread);
    check_index(length, s.keys + 1);
    s.key_lengths[thread] = length;
  }
  if (const int64_t word = thread / kWarpSize; s.kept && word < int64_t{s.batch} * s.kept_words()) {
    const int64_t row = word / s.kept_words(), key = word % s.kept_words() * 32 + thread % kWarpSize;
    const bool kept =
        key < s.keys && inputs.key_mask[row * inputs.key_mask_strides[0] + key * inputs.key_mask_strides[1]];
    const uint32_t bits = __ballot_sync(kAllLanes, kept);
    if (thread % kWarpSize == 0) s.kept[word] = bits;
  }
}

void prepare(const Gpu& gpu, const Params& p, const SequenceInputs& inputs) {
  const Sequences& s = p.sequences;
  const int64_t counts[] = {p.next_item != nullptr, s.packed ? s.packed + 1 : 0, s.key_lengths ? s.batch : 0,
                            s.kept ? int64_t{s.batch} * s.kept_words() * 32 : 0};
  int64_t threads = 0;
  for (const int64_t count : counts) threads = larger(threads, count);
  launch(prepare_kernel, gpu, {.blocks = ceil_div(threads, kThreads), .threads = kThreads, .starts_early = true}, s,
         inputs, p.next_item);
}

void clear(const Gpu& gpu, void* data, int64_t bytes) { fill_zero(gpu, data, bytes); }

}  // namespace fastops::attention
