// Forward for a few queries on many keys, as in decoding from a cache.
//
// The queries of a group's heads are packed into one strip, so that its keys are read once. A block's warps take blocks
// of keys in turn, each through its own ring of copies, and merge their results by their sums. If that leaves the GPU
// short of blocks, the keys are also split among blocks, and a second kernel merges those. Bound by memory: the bytes
// of K and V.
#include "attention/online_softmax.cuh"
#include "attention/sm80.cuh"
#include "common/index.cuh"

namespace fastops::attention {

// For each row of the output and each split: its sum, and the normalised out. Unused if there is one split.
struct Partials {
  RowSum<float>* sums;
  float* out;
  int splits;
};

constexpr int strips_of(const Params& p) { return ceil_div(p.sequences.queries * p.group, 16); }

// A block's share of the work. Its rows are in the order of lse: by head, then by query.
struct DecodeWork : Sequence {
  int kv_head, first_row, rows, split;

  FASTOPS_DEVICE DecodeWork(const Params& p, int splits) {
    uint32_t rest = blockIdx.x;
    const auto take = [&](uint32_t count) -> int {
      const uint32_t digit = rest % count;
      rest /= count;
      return digit;
    };
    kv_head = take(p.kv_heads), first_row = 16 * take(strips_of(p)), split = take(splits);
    if (p.sequences.key_lengths) check_index(p.sequences.key_lengths[rest], p.sequences.keys + 1);
    Sequence::operator=(p.sequences.at(rest, 0));
    rows = smaller(mask.queries * p.group - first_row, 16);
  }

  FASTOPS_DEVICE int query_of(int row) const { return (first_row + row) % mask.queries; }
  FASTOPS_DEVICE int head_of(const Params& p, int row) const {
    return kv_head * p.group + (first_row + row) / mask.queries;
  }

  template <typename T>
  FASTOPS_DEVICE T* row_in(const Heads& tensor, const Params& p, int row) const {
    return tensor.at<T>(batch, query_of(row), head_of(p, row));
  }
};

template <typename T, int kHead>
struct DecodeShared {
  static constexpr int kWarps = kHead == 256 ? 2 : 4, kStages = 3, kKeys = kHead == 64 ? 32 : 16;
  union OfWarp {
    SharedTile<T, kKeys, kHead> ring[kStages][2];
    struct {
      float out[16][kHead + 8];
      RowSum<float> sums[16];
    } result;
  } warps[kWarps];
  DecodeWork work;  // Here it takes no registers.
};

template <typename T, int kHead>
FASTOPS_DEVICE void attend_to_share(typename DecodeShared<T, kHead>::OfWarp& mine, const Params& p,
                                    const DecodeWork& work, int splits) {
  using Shared = DecodeShared<T, kHead>;
  constexpr int kStages = Shared::kStages, kKeys = Shared::kKeys, kStep = Shared::kWarps * kKeys;
  const Mask& mask = work.mask;
  const int all_begin = mask.key_begin(0), all_end = mask.key_end(0, mask.queries);
  const int share = round_up(ceil_div(larger(all_end - all_begin, 0), splits), kStep),
            begin = all_begin + work.split * share;
  const int first = begin + warp_index() * kKeys, end = smaller(begin + share, all_end);
  const auto next_from = [&](int key) {
    while (mask.kept && key < end && !mask.keeps_any(key, kKeys)) key += kStep;
    return key;
  };
  int ahead = first;
  const auto fetch = [&](int stage) {
    if (ahead = next_from(ahead); ahead < end) {
      fetch_keys<kWarpSize>(mine.ring[stage][0], p.k, work, work.kv_head, ahead);
      fetch_keys<kWarpSize>(mine.ring[stage][1], p.v, work, work.kv_head, ahead);
      ahead += kStep;
    }
    ptx::commit_copies();
  };
  for (int stage = 0; stage < kStages; ++stage) fetch(stage);

  uint32_t q[kHead / 16][1][4];
  each_index<2>([&](int half) FASTOPS_INLINE {
    const T* row = work.row_in<T>(p.q, p, smaller(accumulator_row(2 * half), work.rows - 1));
    each_index<kHead / 8>([&](int i) {
      const int col = accumulator_col(4 * i);
      q[i / 2][0][i % 2 * 2 + half] = col < p.q.size ? load_aligned<2>(row + col).words[0] : 0;
    });
  });
  Strips<1, kHead> out;
  OnlineSoftmax<T, true> softmax;
  for (int key = first, stage = 0; (key = next_from(key)) < end; key += kStep, stage = (stage + 1) % kStages) {
    ptx::await_copies<kStages - 1>();
    __syncwarp();
    Strips<1, kKeys> scores;
    scores.add_dots(q, mine.ring[stage][0]);
    if (!mask.allows_all(0, mask.queries, key, kKeys))
      hide_keys(scores.values[0], mask, {work.query_of(accumulator_row(0)), work.query_of(accumulator_row(2))}, key);
    to_logits<T>(scores.values[0], p);
    rescale(out.values[0], softmax.step(scores.values[0], p));
    out.add_weighted_rows(scores, mine.ring[stage][1]);
    __syncwarp();
    fetch(stage);
  }
  ptx::await_copies<0>();

  const auto factors = Vec<float, 2>::from([&](int half) {
    const RowSum<float> sum = softmax.row_sum(p, half);
    if (threadIdx.x % 4 == 0) mine.result.sums[accumulator_row(2 * half)] = sum;
    return softmax.factor_for(p, sum);
  });
  each_index<kHead / 2>(
      [&](int i) { mine.result.out[accumulator_row(i)][accumulator_col(i)] = out.values[0][i] * factors[half_of(i)]; });
}

template <typename T, int kHead>
__global__ void __launch_bounds__(DecodeShared<T, kHead>::kWarps* kWarpSize, 2)
    decode_kernel(const __grid_constant__ Params p, const Partials partials) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = DecodeShared<T, kHead>;
    auto& warps = dynamic_shared<Shared>()->warps;
    DecodeWork& work = dynamic_shared<Shared>()->work;
    ptx::await_previous_kernel();
    if (threadIdx.x == 0) work = DecodeWork(p, partials.splits);
    __syncthreads();
    attend_to_share<T, kHead>(warps[warp_index()], p, work, partials.splits);
    __syncthreads();

    for (int i = 4 * threadIdx.x; i < work.rows * kHead; i += 4 * blockDim.x) {
      const int row = i / kHead, col = i % kHead;
      if (col >= p.out.size) continue;
      using PerWarp = Vec<float, Shared::kWarps>;
      const float peak = PerWarp::from([&](int warp) { return warps[warp].result.sums[row].peak; }).max();
      const auto weights =
          PerWarp::from([&](int warp) { return warps[warp].result.sums[row].total_from(finite_or_zero(peak)); });
      RowSum<float> all{peak, weights.sum()};
      const bool has_sink = p.sinks && work.split == 0;
      const float decay = has_sink ? all.add_sink(sink_of<float>(p, work.head_of(p, row))) : 1;
      Vec<float, 4> sum = {};
      each_index<Shared::kWarps>(
          [&](int warp) { sum += load_aligned<4>(&warps[warp].result.out[row][col]).unpack() * weights[warp]; });
      sum = sum * (all.total == 0 ? 0 : decay / all.total);

      const int64_t place =
          (p.lse_offset(work, work.kv_head * p.group) + work.first_row + row) * partials.splits + work.split;
      if (partials.splits == 1) {
        if (col == 0) static_cast<float*>(p.lse)[place] = all.lse();
        store_aligned(work.row_in<T>(p.out, p, row) + col, pack<T>(sum));
      } else {
        if (col == 0) partials.sums[place] = all;
        store_aligned(partials.out + place * p.out.size + col, pack<float>(sum));
      }
    }
  }
}

constexpr int kMaxMergingWarps = 16;

// A block takes a row. Lanes take columns, and warps take splits.
template <typename T>
__global__ void merge_splits_kernel(const __grid_constant__ Params p, const Partials partials) {
  ptx::await_previous_kernel();
  const int64_t row = blockIdx.x;
  const RowSum<float>* sums = partials.sums + row * partials.splits;
  float largest = -kInfinity<float>, total = 0;
  for (int split = threadIdx.x; split < partials.splits; split += kWarpSize) largest = fmaxf(largest, sums[split].peak);
  largest = finite_or_zero(reduce_lanes<Max>(largest));
  for (int split = threadIdx.x; split < partials.splits; split += kWarpSize) total += sums[split].total_from(largest);
  total = reduce_lanes<Sum>(total);
  if (threadIdx.x + threadIdx.y == 0) static_cast<float*>(p.lse)[row] = largest + logf(total);

  const uint32_t head = blockIdx.x / p.sequences.queries;
  T* out = p.out.at<T>(head / p.heads, blockIdx.x % p.sequences.queries, head % p.heads);
  for (int first = 0; first < p.out.size; first += 4 * kWarpSize) {
    const int col = first + 4 * threadIdx.x;
    Vec<float, 4> sum = {};
#pragma unroll 4
    for (int split = threadIdx.y; split < partials.splits && col < p.out.size; split += blockDim.y) {
      sum += load_aligned<4>(partials.out + (row * partials.splits + split) * p.out.size + col).unpack() *
             sums[split].total_from(largest);
    }
    sum = sum_thread_column<kMaxMergingWarps * kWarpSize>(sum);
    if (threadIdx.y == 0 && col < p.out.size) store_aligned(out + col, pack<T>(sum * (total == 0 ? 0 : 1 / total)));
  }
}

// As many as run at once, but with enough keys each to repay their partial results.
int decoding_splits(const Gpu& gpu, const Params& p) {
  constexpr int kFewestKeys = 256;
  const int64_t resident = 2 * gpu.multiprocessors;
  const int64_t unsplit = int64_t{p.sequences.batch} * p.kv_heads * strips_of(p);
  return larger(smaller(resident / unsplit, p.sequences.keys / kFewestKeys), 1);
}

void decode(const Gpu& gpu, const Params& p, int splits, float* workspace) {
  const int64_t rows = int64_t{p.sequences.batch} * p.heads * p.sequences.queries;
  const Partials partials{reinterpret_cast<RowSum<float>*>(workspace + rows * splits * p.out.size), workspace, splits};
  with_half_type(p.dtype, [&]<typename T>(T) {
    with_padded_head_size<64, 256>(p, [&]<int kHead>(Constant<kHead>) {
      launch(decode_kernel<T, kHead>, gpu,
             {.blocks = int64_t{p.sequences.batch} * p.kv_heads * strips_of(p) * splits,
              .threads = DecodeShared<T, kHead>::kWarps * kWarpSize,
              .shared_bytes = sizeof(DecodeShared<T, kHead>),
              .starts_early = true},
             p, partials);
    });
    if (splits == 1) return;
    launch(merge_splits_kernel<T>, gpu,
           {.blocks = rows,
            .threads = kWarpSize,
            .thread_rows = smaller(next_power_of_two(ceil_div(splits, 4)), kMaxMergingWarps),
            .starts_early = true},
           p, partials);
  });
}

}  // namespace fastops::attention
