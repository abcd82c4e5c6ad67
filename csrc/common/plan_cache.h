#pragma once

#include <cstddef>
#include <map>
#include <tuple>

namespace fastops {

// make(), or what it gave for the same keys, which must be all that it depends on. Each lambda has its own cache, in
// each thread.
template <typename Make, typename... Keys>
auto cached_plan(const Make& make, const Keys&... keys) {
  constexpr std::size_t kMostPlans = 4096;  // Sizes that keep changing must not fill memory.
  thread_local std::map<std::tuple<Keys...>, decltype(make())> plans;
  const std::tuple<Keys...> key{keys...};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(key, make()).first->second;
}

}  // namespace fastops
