// The GEMM's own second kernel, since libraries link to none of each other's.
#include "gemm/split_k.cu"
