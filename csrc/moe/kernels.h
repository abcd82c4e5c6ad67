// The launchers of the grouped products. Those for tensor cores are instantiated in units/.
#pragma once

#include "moe/moe.h"

namespace fastops::moe {

struct GroupedTask {
  const GroupedProblem& grouped;
  const gemm::Plan& plan;
  const Span* schedule;
};

void launch_simt(const Gpu& gpu, const GroupedTask& task);

template <typename T>
void launch_sm80(const Gpu& gpu, const GroupedTask& task);

template <typename T>
void launch_sm90(const Gpu& gpu, const GroupedTask& task);

}  // namespace fastops::moe
