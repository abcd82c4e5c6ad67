// Turns the caller's description of the sequences into the arrays that the kernels read. A bad boundary or length stops
// here, before anything is addressed by it.
#include "attention/attention.h"
#include "common/index.cuh"
#include "common/reduce.cuh"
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

// A block takes a row, and a thread a word.
FASTOPS_DEVICE void pack_key_mask(const Sequences& s, const SequenceInputs& inputs, int64_t row) {
  const bool* given = inputs.key_mask + row * inputs.key_mask_strides[0];
  int begin = s.keys, end = 0, count = 0;
  for (int word = threadIdx.x; word < s.kept_words(); word += kThreads) {
    uint32_t bits = 0;
    FASTOPS_UNROLL
    for (int bit = 0; bit < 32; ++bit) {
      const int key = 32 * word + bit;
      bits |= uint32_t{key < s.keys && given[key * inputs.key_mask_strides[1]]} << bit;
    }
    s.kept[row * s.kept_words() + word] = bits;
    if (bits)
      begin = smaller(begin, 32 * word + __ffs(bits) - 1), end = 32 * word + 32 - __clz(bits), count += __popc(bits);
  }
  // A double holds any int, and has the reductions.
  const KeptKeys all{int(-reduce_thread_row<Max, double>(-begin)), int(reduce_thread_row<Max, double>(end)),
                     int(reduce_thread_row<Sum, double>(count))};
  if (threadIdx.x == 0) s.kept_keys[row] = all;
}

__global__ void prepare_kernel(const Sequences s, const SequenceInputs inputs, uint32_t* next_item) {
  ptx::await_previous_kernel();
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread == 0 && next_item) *next_item = 0;
  if (s.packed && thread <= s.packed) {
    copy_boundary(s.query_starts, inputs.query_starts, thread, s.packed, s.queries);
    copy_boundary(s.key_starts, inputs.key_starts, thread, s.packed, s.keys);
  }
  if (inputs.key_lengths && thread < s.batch) {
    const int64_t length = read_index(inputs.key_lengths, thread);
    check_index(length, s.keys + 1);
    s.key_lengths[thread] = length;
  }
  if (s.kept && blockIdx.x < s.batch) pack_key_mask(s, inputs, blockIdx.x);
}

void prepare(const Gpu& gpu, const Params& p, const SequenceInputs& inputs) {
  const Sequences& s = p.sequences;
  const int64_t counts[] = {p.next_item != nullptr, s.packed ? s.packed + 1 : 0, inputs.key_lengths ? s.batch : 0,
                            s.kept ? int64_t{s.batch} * kThreads : 0};
  int64_t threads = 0;
  for (const int64_t count : counts) threads = larger(threads, count);
  launch(prepare_kernel, gpu, {.blocks = ceil_div(threads, kThreads), .threads = kThreads, .starts_early = true}, s,
         inputs, p.next_item);
}

void clear(const Gpu& gpu, void* data, int64_t bytes) { fill_zero(gpu, data, bytes); }

}  // namespace fastops::attention
