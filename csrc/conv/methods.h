// What each method provides. The functions mean what their namesakes in conv.h do.
#pragma once

#include "conv/conv.h"

namespace fastops::conv {

struct Launchers {
  int64_t (*moment_parts)(const Gpu&, const Problem&);  // null for a method that takes no moments
  void (*fprop)(const Gpu&, const Problem&);
  int (*wgrad_splits)(const Gpu&, const Problem&);
  void (*wgrad)(const Gpu&, const Problem&, int splits);
};

Launchers simt_launchers();
Launchers sm80_launchers();
Launchers sm90_launchers();
Launchers depthwise_launchers();

// Follows an fprop of merged groups.
void recompute_nans(const Gpu& gpu, const Problem& p);

}  // namespace fastops::conv
