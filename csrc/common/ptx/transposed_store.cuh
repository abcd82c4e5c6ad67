// stmatrix for accumulators whose rows are contiguous in the output, rather than their columns.
#pragma once

#include "common/ptx/sm90.cuh"

namespace fastops::ptx {

// The inverse of load_matrices<true>(): lane 8i + c gives the address of column c of matrix i.
FASTOPS_DEVICE void store_matrices_transposed(uint32_t column_address, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(column_address),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

}  // namespace fastops::ptx
