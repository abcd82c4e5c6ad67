// The count, the mean and the squared deviations of a set of values.
//
// Squares are always taken about a mean, and sets are merged by the formula of Chan, Golub and LeVeque, since
// E[x^2] - mean^2 cancels.
#pragma once

#include "common/math.cuh"
#include "common/vec.cuh"

namespace fastops {

// Of N channels, over the same positions.
template <typename A, int N>
struct Moments {
  static constexpr int kRows = 3;

  A count;
  Vec<A, N> mean, squares;

  static FASTOPS_DEVICE Moments at(const A* column, int64_t pitch) {
    return {column[0], {column[pitch]}, {column[2 * pitch]}};
  }

  FASTOPS_DEVICE Vec<A, N> row(int index) const {
    return index == 0 ? Vec<A, N>::filled(count) : index == 1 ? mean : squares;
  }

  // Welford's update: the same as below for a set of one, in two thirds of the instructions.
  FASTOPS_DEVICE void operator+=(const Vec<A, N>& values) {
    const Vec<A, N> gap = values - mean;
    mean += gap * fast_reciprocal(++count);
    squares += gap * (values - mean);
  }

  FASTOPS_DEVICE void operator+=(const Moments& other) {
    if (other.count == 0) return;
    const A share = other.count / (count + other.count);
    const Vec<A, N> gap = other.mean - mean;
    mean += gap * share;
    squares += gap * (count * share) * gap + other.squares;
    count += other.count;
  }
};

}  // namespace fastops
