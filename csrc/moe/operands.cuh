// The operands of a grouped product on Hopper, in a half type.
//
// B comes by TMA, and so does A unless its rows are gathered. Then the producer's whole warpgroup copies them by
// cp.async, into the layout that TMA would have made.
#pragma once

#include "gemm/tma_operands.cuh"
#include "moe/scheduler.cuh"

namespace fastops::moe {

template <typename T, gemm::TileName kName, Grouping kGrouping>
class GroupedOperands {
  using Dense = gemm::TmaOperands<T, kName>;
  static constexpr int kN = tile_shape(kName).n, kDepth = kPanelCols;
  static constexpr bool kByRows = kGrouping == Grouping::rows;
  static_assert(tile_shape(kName).m == kTileRows);

 public:
  using Output = T;
  using Stage = typename Dense::Stage;
  static constexpr gemm::TileName kTile = kName;

  GroupedOperands(const Gpu& gpu, const GroupedProblem& grouped) : tokens_(grouped.tokens) {
    const gemm::Problem& p = grouped.p;
    if (!tokens_) a_ = kByRows ? map_of(gpu, p, p.a, p.m, 1, kTileRows) : window_map(gpu, p, p.a, p.m);
    // The two halves of a gated tile are rows of one matrix.
    const bool gated = p.epilogue.chain.is_gated;
    is_b_broadcast_ = p.b.batch_strides[1] == 0;
    b_ = kByRows ? map_of(gpu, p, p.b, gated ? 2 * p.n : p.n, is_b_broadcast_ ? 1 : grouped.groups.count, kN / 2)
                 : window_map(gpu, p, p.b, p.n);
    to_second_box_ = gated ? p.n : kN / 2;
  }

  FASTOPS_DEVICE void prefetch() const {
    if (!tokens_) ptx::prefetch(a_);
    ptx::prefetch(b_);
  }

  static FASTOPS_DEVICE int reading_warps(const gemm::Problem&) { return 0; }
  FASTOPS_DEVICE int copying_threads() const { return tokens_ ? kWarpgroupSize : 0; }

  template <typename Pipeline>
  FASTOPS_DEVICE void produce(Pipeline& pipeline, const GroupedJob<kGrouping>& job, int warp) const {
    if (warp > 0 && !tokens_) return;
    with_layout(job.p, [&](auto transpose_b, auto gathers)
                           FASTOPS_INLINE { load<transpose_b.value, gathers.value>(pipeline, job, warp); });
  }

  template <typename Consumer, int kStrips>
  FASTOPS_DEVICE void multiply(float (&accumulators)[kStrips][kN / 2], Consumer& consumer, const gemm::Problem& p,
                               const gemm::Work& work, int first_strip) const {
    // wgmma names them as inputs. Left undefined, they would hold their registers through the last tile's epilogue.
    // Unpinned, the zeros would be made anew for each mainloop.
    each_index<kStrips>([&](int s) {
      each_index<kN / 2>([&](int i) { accumulators[s][i] = 0; });
      ptx::pin(accumulators[s]);
    });
    // Half of the groups end in a tile whose second strip has no rows.
    if constexpr (kByRows && kStrips > 1) {
      if (work.matrix - work.m <= 64)
        return multiply_strips(reinterpret_cast<float (&)[1][kN / 2]>(accumulators), consumer, p, work, first_strip);
    }
    multiply_strips(accumulators, consumer, p, work, first_strip);
  }

 private:
  // A thread's share of a gathered A: 16 bytes of every sixteenth row, in each panel.
  struct Gather {
    static constexpr int kRows = (kByRows ? kTileRows : kDepth) / 16, kPanels = kByRows ? 1 : kTileRows / kPanelCols;
    int tokens[kRows];  // By depth, -1 for a row of zeros.

    static FASTOPS_DEVICE int first_row() { return threadIdx.x % kWarpgroupSize / 8; }

    // By rows, once for a tile. Those past the span are never stored, and repeat its last.
    FASTOPS_DEVICE void look_up(const int* all_tokens, const Span& span) {
      each_index<kRows>(
          [&](int i) { tokens[i] = all_tokens[larger(smaller(span.begin + first_row() + 16 * i, span.end - 1), 0)]; });
    }

    // By depth, each lane loads one of the tokens that its warp needs for the two stages from `k` on.
    static FASTOPS_DEVICE int look_ahead(const int* all_tokens, int k, const Span& span) {
      const int lane = threadIdx.x % kWarpSize, row = k + lane / 4 * 16 + first_row() / 4 * 4 + lane % 4;
      return row >= span.begin && row < span.end ? all_tokens[row] : -1;
    }

    FASTOPS_DEVICE void deal(int of_lane, int stage_of_two) {
      each_index<kRows>(
          [&](int i) { tokens[i] = __shfl_sync(kAllLanes, of_lane, 16 * stage_of_two + 4 * i + first_row() % 4); });
    }

    // From `col` on, in a matrix with `cols`. A copy that may be short takes several times the instructions.
    FASTOPS_DEVICE void copy(Stage& stage, const T* matrix, uint32_t row_bytes, int col, int cols,
                             bool has_all_rows) const {
      const int chunk = threadIdx.x % 8, my_col = col + 8 * chunk;
      const uint32_t place =
          ptx::shared_address(stage.a) + first_row() * kPanelRowBytes + (chunk ^ first_row() % 8) * 16;
      const auto each_copy = [&](auto bytes_of) FASTOPS_INLINE {
        each_index<kRows * kPanels>([&](int index) {
          const int i = index / kPanels, panel = index % kPanels, bytes = bytes_of(i, panel);
          const char* source =
              reinterpret_cast<const char*>(matrix + my_col) + uint64_t{uint32_t(tokens[i])} * row_bytes;
          ptx::copy_async(place + panel * kSquarePanelBytes + 16 * i * kPanelRowBytes,
                          bytes ? source + panel * kPanelRowBytes : static_cast<const void*>(matrix), bytes);
        });
      };
      if (has_all_rows && col + kPanels * kPanelCols <= cols) return each_copy([](int, int) { return 16; });
      each_copy([&](int i, int panel) -> int {
        return !kByRows && tokens[i] < 0 ? 0 : larger(smaller(cols - my_col - kPanelCols * panel, 8), 0) * sizeof(T);
      });
    }
  };

  template <typename Consumer, int kStrips>
  FASTOPS_DEVICE void multiply_strips(float (&accumulators)[kStrips][kN / 2], Consumer& consumer,
                                      const gemm::Problem& p, const gemm::Work& work, int first_strip) const {
    with_layout(p, [&]<typename TransposeB, typename Gathers>(TransposeB, Gathers) FASTOPS_INLINE {
      consumer.multiply(accumulators, work.stages(), [&](const Stage& stage, int, bool accumulate) FASTOPS_INLINE {
        // cp.async writes through another proxy than wgmma reads by, and its threads do not wait for it to land.
        if constexpr (Gathers::value) ptx::publish_shared_writes();
        Dense::template multiply_stage<!kByRows, TransposeB::value>(accumulators, stage, first_strip, accumulate);
      });
    });
  }

  // Calls visit(transpose B, gather A) with constants.
  template <typename Visit>
  FASTOPS_DEVICE void with_layout(const gemm::Problem& p, Visit&& visit) const {
    if constexpr (kByRows) {
      if (!p.b.transposed)
        return tokens_ ? visit(Constant<false>{}, Constant<true>{}) : visit(Constant<false>{}, Constant<false>{});
    }
    tokens_ ? visit(Constant<true>{}, Constant<true>{}) : visit(Constant<true>{}, Constant<false>{});
  }

  static TensorMap map_of(const Gpu& gpu, const gemm::Problem& p, const gemm::Operand& operand, int64_t outer,
                          int64_t matrices, int box_rows) {
    const bool transposed = operand.transposed;
    return make_tensor_map(
        gpu, {.data = operand.data,
              .sizes = {transposed ? outer : p.k, transposed ? p.k : outer, matrices, 1},
              .strides = {transposed ? operand.k_stride : operand.outer_stride, operand.batch_strides[1], 0},
              .box_rows = transposed ? kDepth : box_rows,
              .dtype = p.dtype});
  }

  // By depth, a stage must hold no row of another group, which may be anything. So the third coordinate picks the first
  // row of a window, and the second moves the box within it: what sticks out above the window arrives as zeros.
  static TensorMap window_map(const Gpu& gpu, const gemm::Problem& p, const gemm::Operand& operand, int64_t outer) {
    return make_tensor_map(gpu, {.data = operand.data,
                                 .sizes = {outer, kDepth, p.k, 1},
                                 .strides = {operand.k_stride, operand.k_stride, 0},
                                 .box_rows = kDepth,
                                 .dtype = p.dtype});
  }

  // `k` is the stage's first. By depth the last stage ends with the group, so that the first may start before it.
  template <bool kTransposeB, bool kGathers>
  FASTOPS_DEVICE void load_boxes(Stage& stage, ptx::Mbarrier& full, const GroupedWork& work, int k, bool shares_b,
                                 int turn) const {
    const int m = work.m, n = work.n, group = is_b_broadcast_ ? 0 : work.span.group,
              window = larger(k, work.span.begin);
    const auto in_window = [&](int col) { return Coordinates{col, k - window, window, 0}; };
    if constexpr (!kGathers && kByRows) ptx::tma_load(stage.a, a_, {k, m, 0, 0}, full);
    if constexpr (!kGathers && !kByRows) {
      each_index<kTileRows / 64>(
          [&](int i) { ptx::tma_load(stage.a + i * kSquarePanelBytes, a_, in_window(m + 64 * i), full); });
    }
    constexpr int kBoxes = kTransposeB ? kN / 64 : 2;
    const auto load_b = [&](int i, auto load) FASTOPS_INLINE {
      const Coordinates at = !kByRows      ? in_window(n + 64 * i)
                             : kTransposeB ? Coordinates{n + 64 * i, k, group, 0}
                                           : Coordinates{k, n + i * to_second_box_, group, 0};
      load(stage.b + i * int(sizeof(stage.b) / kBoxes), b_, at, full);
    };
    if (shares_b) {
      each_index<ceil_div(kBoxes, 2)>([&](int i) {
        if (kBoxes % 2 == 0 || turn + 2 * i < kBoxes)
          load_b(turn + 2 * i, [](auto&&... box) FASTOPS_INLINE { ptx::tma_load_to_pair(box...); });
      });
    } else {
      each_index<kBoxes>([&](int i) { load_b(i, [](auto&&... box) FASTOPS_INLINE { ptx::tma_load(box...); }); });
    }
  }

  template <bool kTransposeB, bool kGathers, typename Pipeline>
  FASTOPS_DEVICE void load(Pipeline& pipeline, const GroupedJob<kGrouping>& job, int warp) const {
    const gemm::Problem& p = job.p;
    typename Pipeline::Cursor cursor;
    job.scheduler.each_work([&](const GroupedWork& work) FASTOPS_INLINE {
      const bool shares_b = job.scheduler.cluster == 2 && work.span.pair == Span::together;
      const int first_k = kByRows ? 0 : work.span.end - work.k_end * kDepth;
      Gather gather;
      const auto fill = [&](int step) FASTOPS_INLINE {
        const int k = first_k + step * kDepth;
        pipeline.ring.await_free(cursor);
        Stage& stage = pipeline.stages[cursor.stage];
        if (warp == 0 && ptx::elect_one()) {
          ptx::Mbarrier& full = pipeline.ring.expect(cursor, kGathers ? sizeof(stage.b) : sizeof(stage));
          load_boxes<kTransposeB, kGathers>(stage, full, work, k, shares_b, (blockIdx.x ^ step) % 2);
        }
        __syncwarp();
        if constexpr (kGathers) {
          const uint32_t row_bytes = (kByRows ? p.a.outer_stride : p.a.k_stride) * sizeof(T);
          gather.copy(stage, static_cast<const T*>(p.a.data), row_bytes, kByRows ? k : work.m, kByRows ? p.k : p.m,
                      kByRows || k >= work.span.begin);
          pipeline.ring.full[cursor.stage].arrive_after_copies();
        }
        cursor.advance();
      };
      if constexpr (kGathers && !kByRows) {
        // Tokens are loaded two stages ahead. A wait for each stage's own would leave only that stage in flight.
        int held = Gather::look_ahead(tokens_, first_k, work.span);
        _Pragma("unroll 1") for (int pair = 0; pair < work.k_end; pair += 2) {
          const int coming = Gather::look_ahead(tokens_, first_k + (pair + 2) * kDepth, work.span);
          _Pragma("unroll 1") for (int step = pair; step < smaller(pair + 2, work.k_end); ++step)
              gather.deal(held, step - pair),
              fill(step);
          held = coming;
        }
      } else {
        if constexpr (kGathers) gather.look_up(tokens_, work.span);
        _Pragma("unroll 1") for (int step = 0; step < work.k_end; ++step) fill(step);
      }
    });
    // The copies of a thread that has left would have nobody to report them.
    if (kGathers || job.scheduler.cluster > 1) pipeline.ring.drain(cursor);
  }

  TensorMap a_ = {}, b_;
  const int* tokens_;
  int to_second_box_;  // in rows of B
  bool is_b_broadcast_;
};

}  // namespace fastops::moe
