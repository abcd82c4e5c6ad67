#pragma once

// Whether this unit can hold device code. A header that bindings and kernels share keeps its device code behind this.
#ifdef __CUDACC__
#define FASTOPS_DEVICE_CODE 1
#else
#define FASTOPS_DEVICE_CODE 0
#endif
