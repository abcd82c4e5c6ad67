#pragma once

namespace fastops::ptx {

// 10 * major + minor, of the GPU that this code is being compiled for; 0 on the host.
#ifdef __CUDA_ARCH__
constexpr int kCapability = __CUDA_ARCH__ / 10;
#else
constexpr int kCapability = 0;
#endif

}  // namespace fastops::ptx
