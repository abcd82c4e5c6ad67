// Products over groups of rows whose sizes only the device knows, and the rest of a mixture of experts.
//
// A token has k slots, one for each of its experts. Sorted by expert, the slots are the rows of every grouped matrix.
#pragma once

#include "gemm/gemm.h"
#include "moe/gate.h"

namespace fastops::moe {

// Group g has the rows from ends[g - 1] to ends[g]. Those after the last end are in none.
struct Groups {
  const int* ends;
  int count;
  int rows;
};

//   rows:   out[group's rows] = A[group's rows] B[group], as in fprop and dgrad
//   depth:  out[group] = A[group's rows]' B[group's rows], as in wgrad. Both operands are transposed.
enum class Grouping { rows, depth };

// Grouped by rows, p is one matrix, and B steps by its inner batch stride. By depth, p has a matrix for each group.
// The output's rows are padded to 16 bytes.
struct GroupedProblem {
  gemm::Problem p;
  Grouping grouping;
  Groups groups;
  const int* tokens = nullptr;     // If not null, row r of the groups is row tokens[r] of A.
  int64_t bias_stride = 0;         // between groups
  bool transposes_output = false;  // by depth: the output is [group, n, m]
  Gate gate;                       // by rows, on tensor cores in a half type: it takes the place of the output
};

// One entry of a schedule: a tile's rows, or by depth a whole group's.
struct alignas(16) Span {
  int group, begin, end;
  // Entries 2i and 2i + 1 go to the two blocks of a cluster, which load B together if they have the same.
  enum Pair : int { unused, apart, together } pair;
};

constexpr int kTileRows = 128;  // of every tile that is used here

// An upper bound, and even.
constexpr int64_t schedule_size(Grouping grouping, const Groups& groups) {
  if (grouping == Grouping::depth) return groups.count;
  return round_up(groups.rows / kTileRows + int64_t{smaller(groups.count, groups.rows)}, 2);
}

// Traps unless the ends rise, from 0 to at most the number of rows.
void make_schedule(const Gpu& gpu, Grouping grouping, const Groups& groups, Span* schedule);

// Writes zeros to the rows that are in no group.
void clear_ungrouped_rows(const Gpu& gpu, const Groups& groups, const Rows& matrix, DType dtype);

gemm::Plan make_plan(const Gpu& gpu, const GroupedProblem& grouped, Path path);

void run(const Gpu& gpu, const GroupedProblem& grouped, const gemm::Plan& plan, const Span* schedule);

// How many columns of a row make one of Gate::dots in the product's epilogue.
constexpr int columns_per_dot(gemm::TileName tile) { return tile == gemm::TileName::sm80 ? 64 : tile_shape(tile).n; }

// The gate as a pass of its own. In backward it reads the hidden values' gradient, and writes one dot for each row.
void run_gate(const Gpu& gpu, const Gate& gate, const Groups& groups, const Rows& grad_hidden, DType dtype);

// A stable counting sort. The slots of remote experts come last, and are in no group.
struct SortParams {
  Buffer ids, weights;  // [tokens][k]
  int slots, k, experts;
  int* counts;                                           // a workspace of sort_workspace_size()
  int *ends, *row_of_slot, *slot_of_row, *token_of_row;  // A remote slot's row is given as -1.
};

int64_t sort_workspace_size(const SortParams& p);
void sort_by_expert(const Gpu& gpu, const SortParams& p);

// out[row] = weights[slot_of_row[row]], in the accumulator's type.
void sort_weights(const Gpu& gpu, Buffer weights, const int* slot_of_row, int rows, Buffer out);

// out[token] = the sum of its slots' rows, each times its weight if there are any.
struct CombineParams {
  Rows rows;
  const int* row_of_slot;
  Buffer weights, out;
  int64_t tokens, k, width;
};

void combine(const Gpu& gpu, const CombineParams& p);

// out[slot] = the sum of its row's dots, plus dot(grad[token], bias[expert]) if there is a bias.
struct WeightGradientParams {
  Rows dots, grad;
  const int* row_of_slot;
  Buffer ids, bias, out;
  int64_t slots, k, dots_per_row, width;
  DType dtype;  // of grad
};

void weight_gradient(const Gpu& gpu, const WeightGradientParams& p);

// out[group] = the sum of its rows. With weights, row r is weights[slots[r]] * x[tokens[r]].
struct GroupSumParams {
  Rows x;
  Groups groups;
  const int *tokens, *slots;
  Buffer weights, out;
  int64_t width;
  DType dtype;  // of x
};

void sum_groups(const Gpu& gpu, const GroupSumParams& p);

// Each token's k largest scores, the largest first, and divided by their sum if `normalizes`.
struct TopKParams {
  Buffer scores;   // [tokens][experts]
  Buffer weights;  // [tokens][k]. In backward, their gradient.
  int64_t* ids;    // [tokens][k]
  Buffer dense;    // [tokens][experts]: `mark` for a chosen expert, or else 0. In backward, the scores' gradient.
  int64_t tokens;
  int experts, k;
  bool normalizes;
  double mark;
};

void top_k_forward(const Gpu& gpu, const TopKParams& p);
void top_k_backward(const Gpu& gpu, const TopKParams& p);

}  // namespace fastops::moe
