#pragma once

#include "common/ptx/sm90.cuh"

namespace fastops::ptx {

inline void store_matrices_transposed(uint32_t column_address, const uint32_t (&m)[4]) {
  struct Operands {
    const uint32_t* values;
    uint16_t* column;
  } mine{m, reinterpret_cast<uint16_t*>(emulator::shared_pointer(column_address, 16))};
  emulator::collective(mine, [](Operands** lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        lanes[i / 2 * 8 + lane % 4 * 2 + i % 2]->column[lane / 4] = lanes[lane]->values[i / 2] >> i % 2 * 16;
      }
    }
  });
}

}  // namespace fastops::ptx
