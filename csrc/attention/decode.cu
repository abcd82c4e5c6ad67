// Forward for a few queries on many keys, as in decoding from a cache.
//
// The queries of a group's heads are packed into one strip, so that its keys are read once. The keys are split among
// blocks of one warp, each with its own ring of copies, and a second kernel merges their results by exp(lse). Bound by
// memory: the bytes of K and V.
#include "attention/online_softmax.cuh"
#include "attention/sm80.cuh"

namespace fastops::attention {

template <typename T, int kHead>
struct DecodeShared {
  static constexpr int kStages = 3, kKeys = kHead == 64 ? 32 : 16;
  SharedTile<T, 16, kHead> q;
  SharedTile<T, kKeys, kHead> k[kStages], v[kStages];
};

// For each row of the output and each split: the lse, and the normalised out.
struct Partials {
  float *lse, *out;
  int splits;
};

constexpr int strips_of(const Params& p) { return ceil_div(p.sequences.queries * p.group, 16); }

template <typename T, int kHead>
__global__ void __launch_bounds__(kWarpSize) decode_kernel(const __grid_constant__ Params p, const Partials partials) {
  if constexpr (ptx::kHasSm80 && is_half<T>) {
    using Shared = DecodeShared<T, kHead>;
    constexpr int kStages = Shared::kStages, kKeys = Shared::kKeys;
    auto& shared = *dynamic_shared<Shared>();
    ptx::await_previous_kernel();
    uint32_t rest = blockIdx.x;
    const auto take = [&](uint32_t count) -> int {
      const uint32_t digit = rest % count;
      rest /= count;
      return digit;
    };
    const int kv_head = take(p.kv_heads), first_row = 16 * take(strips_of(p)), split = take(partials.splits);
    const Sequence sequence = p.sequences.at(rest, 0);
    const Mask& mask = sequence.mask;
    const int rows = mask.queries * p.group - first_row;
    const auto query_of = [&](int row) { return (first_row + row) % mask.queries; };
    const auto head_of = [&](int row) { return kv_head * p.group + (first_row + row) / mask.queries; };

    for (int chunk = threadIdx.x; chunk < 16 * kHead / 8; chunk += kWarpSize) {
      const int row = chunk / (kHead / 8), col = chunk % (kHead / 8) * 8;
      ptx::copy_async(ptx::shared_address(shared.q.at(row, col)),
                      p.q.at<T>(sequence.batch, query_of(row), head_of(row)) + col,
                      row < rows && col < p.q.size ? 16 : 0);
    }

    const int all_begin = mask.key_begin(0), all_end = mask.key_end(0, mask.queries);
    const int share = round_up(ceil_div(larger(all_end - all_begin, 0), partials.splits), kKeys);
    const int begin = all_begin + split * share, end = smaller(begin + share, all_end);
    int ahead = begin;
    const auto fetch = [&](int stage) {
      if (ahead = mask.next_block(ahead, kKeys, end); ahead < end) {
        fetch_keys<kWarpSize>(shared.k[stage], p.k, sequence, kv_head, ahead);
        fetch_keys<kWarpSize>(shared.v[stage], p.v, sequence, kv_head, ahead);
        ahead += kKeys;
      }
      ptx::commit_copies();
    };
    for (int stage = 0; stage < kStages; ++stage) fetch(stage);

    const Vec<int, 2> queries{query_of(accumulator_row(0)), query_of(accumulator_row(2))};
    Strips<1, kHead> out;
    OnlineSoftmax<true> softmax;
    for (int key = begin, stage = 0; (key = mask.next_block(key, kKeys, end)) < end;
         key += kKeys, stage = (stage + 1) % kStages) {
      ptx::await_copies<kStages - 1>();
      __syncwarp();
      Strips<1, kKeys> scores;
      scores.add_dots(shared.q, 0, shared.k[stage]);
      if (!mask.allows_all(0, mask.queries, key, kKeys)) hide_keys(scores.values[0], mask, queries, key);
      to_logits(scores.values[0], p);
      rescale(out.values[0], softmax.step(scores.values[0], p));
      out.add_weighted_rows(scores, shared.v[stage]);
      __syncwarp();
      fetch(stage);
    }
    ptx::await_copies<0>();

    // Rows are in the order of lse: by head, then by query.
    const int64_t first_place = (p.lse_offset(sequence, kv_head * p.group) + first_row) * partials.splits + split;
    const auto factors = softmax.finish(p, [&](int row, float lse) {
      if (row < rows) partials.lse[first_place + row * partials.splits] = lse;
    });
    each_index<kHead / 4>([&](int pair) {
      const int i = 2 * pair, row = accumulator_row(i), col = accumulator_col(i);
      const Vec<float, 2> values{out.values[0][i], out.values[0][i + 1]};
      if (row < rows && col < p.out.size)
        store_aligned(partials.out + (first_place + row * partials.splits) * p.out.size + col,
                      pack<float>(values * factors[half_of(i)]));
    });
  }
}

constexpr int kMaxMergingWarps = 16;

// A block takes a row. Lanes take columns, and warps take splits.
template <typename T>
__global__ void merge_splits_kernel(const __grid_constant__ Params p, const Partials partials) {
  ptx::await_previous_kernel();
  const int64_t row = blockIdx.x;
  const float* lse = partials.lse + row * partials.splits;
  float largest = -kInfinity<float>, total = 0;
  for (int split = threadIdx.x; split < partials.splits; split += kWarpSize) largest = fmaxf(largest, lse[split]);
  largest = finite_or_zero(reduce_lanes<Max>(largest));
  for (int split = threadIdx.x; split < partials.splits; split += kWarpSize) total += fast_exp(lse[split] - largest);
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
             fast_exp(lse[split] - largest);
    }
    sum = sum_thread_column<kMaxMergingWarps * kWarpSize>(sum);
    if (threadIdx.y == 0 && col < p.out.size) store_aligned(out + col, pack<T>(sum * (total == 0 ? 0 : 1 / total)));
  }
}

// As many as run at once, but with enough keys each to repay their partial results.
int decoding_splits(const Gpu& gpu, const Params& p) {
  if (const char* dev = std::getenv("DEV_SPLITS")) return atoi(dev);
  constexpr int kFewestKeys = 64;
  const int64_t resident = gpu.multiprocessors * (p.head_size() <= 128 ? 7 : 3);
  const int64_t unsplit = int64_t{p.sequences.batch} * p.kv_heads * strips_of(p);
  return larger(smaller(resident / unsplit, p.sequences.keys / kFewestKeys), 1);
}

void decode(const Gpu& gpu, const Params& p, int splits, float* workspace) {
  const int64_t rows = int64_t{p.sequences.batch} * p.heads * p.sequences.queries;
  const Partials partials{workspace + rows * splits * p.out.size, workspace, splits};
  with_half_type(p.dtype, [&]<typename T>(T) {
    with_head_size<64>(p, [&]<int kHead>(Constant<kHead>) {
      launch(decode_kernel<T, kHead>, gpu,
             {.blocks = int64_t{p.sequences.batch} * p.kv_heads * strips_of(p) * splits,
              .threads = kWarpSize,
              .shared_bytes = sizeof(DecodeShared<T, kHead>),
              .starts_early = true},
             p, partials);
    });
    launch(merge_splits_kernel<T>, gpu,
           {.blocks = rows,
            .threads = kWarpSize,
            .thread_rows = smaller(next_power_of_two(ceil_div(splits, 4)), kMaxMergingWarps),
            .starts_early = true},
           p, partials);
  });
}

}  // namespace fastops::attention
