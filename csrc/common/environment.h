#pragma once

#include <unistd.h>

#include <cstdlib>
#include <vector>

namespace fastops {

// A variable that may be set while the program runs. getenv reads every entry's text, which takes long on cold caches.
// Setting a variable replaces an entry's address, so the addresses alone tell whether to ask again.
class EnvironmentVariable {
 public:
  explicit EnvironmentVariable(const char* name) : name_(name) {}

  // Empty if it is not set.
  const char* get() {
    if (!environ) return "";
    if (entries_.empty() || has_changed()) {
      entries_.clear();
      for (char** entry = environ; entries_.emplace_back(*entry); ++entry) continue;
      value_ = std::getenv(name_);
    }
    return value_ ? value_ : "";
  }

 private:
  bool has_changed() const {
    char** now = environ;
    for (const char* seen : entries_) {
      if (seen != *now++) return true;
    }
    return false;
  }

  const char *name_, *value_ = nullptr;
  std::vector<char*> entries_;  // with the null that ends them
};

}  // namespace fastops
