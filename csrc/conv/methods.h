// What each method provides. The functions mean what their namesakes in conv.h do.
#pragma once

#include "conv/conv.h"

namespace fastops::conv {

struct Launchers {
  int64_t (*moment_parts)(const Gpu&, const Problem&);  // null for a method that takes no moments
  void (*correlate)(const Gpu&, const Problem&);
  int (*weight_gradient_splits)(const Gpu&, const Problem&);
  void (*weight_gradient)(const Gpu&, const Problem&, int splits);
};

Launchers simt_launchers();
Launchers sm80_launchers();
Launchers sm90_launchers();
Launchers depthwise_launchers();

}  // namespace fastops::conv
