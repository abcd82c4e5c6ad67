#pragma once

// One compiler builds both bindings and kernels.
#define FASTOPS_DEVICE_CODE 1
