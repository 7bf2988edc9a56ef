#pragma once

#include <map>
#include <memory>

#include "troupe/config/families/quantization.hpp"

namespace troupe::worker {

/// Reads a config's lists of modules.
class module_patterns {
public:
  explicit module_patterns(const quantization_config& config) : config_(config) {}

  /// Null if the module stays bf16.
  const weight_scheme* scheme_of(const std::string& module);

  /// All schemes: first those that name the module, then those for every module, then the rest.
  std::vector<const weight_scheme*> ranked_schemes(const std::string& module);

private:
  class expression;

  bool matches(const std::vector<std::string>& patterns, const std::string& module);

  const quantization_config& config_;
  std::map<std::string, std::shared_ptr<expression>> compiled_;
};

}  // namespace troupe::worker
