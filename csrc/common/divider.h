// Division by a number that the host knows. A GPU has no instruction for it, and the usual routine takes a hundred
// clocks or more.
#pragma once

#include <bit>

#include "common/integer.h"

namespace fastops {

class Divider {
 public:
  explicit Divider(int64_t divisor)
      : divisor_(larger(divisor, 1)),
        shift_(smaller(31 + int(std::bit_width(uint64_t(divisor_ - 1))), 62)),
        multiplier_(ceil_div(uint64_t{1} << shift_, divisor_)) {}

  constexpr uint32_t quotient_of_small(uint32_t below_2_to_31) const {
    return uint64_t{below_2_to_31} * multiplier_ >> shift_;
  }

  // These leave the quotient in `value`, and return the remainder.
  constexpr uint32_t split_small(uint32_t& value) const {
    const uint32_t whole = value;
    value = quotient_of_small(whole);
    return whole - value * uint32_t(divisor_);
  }

  constexpr int split(int64_t& value) const {
    const int64_t whole = value;
    value = whole >> 31 ? whole / divisor_ : quotient_of_small(whole);
    return whole - value * divisor_;
  }

 private:
  int64_t divisor_;
  int shift_;
  uint32_t multiplier_;
};

}  // namespace fastops
