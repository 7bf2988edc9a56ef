#include "troupe/actors/worker/weights/module_patterns.hpp"

#include <algorithm>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fmt/core.h>
#include <fnmatch.h>
#include <pcre2.h>

#include "troupe/protocol/error.hpp"

namespace troupe::worker {

/// A regular expression as Python's `re.match` takes it: anchored at the start alone.
class module_patterns::expression {
public:
  explicit expression(std::string_view pattern) : pattern_(pattern) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                              PCRE2_ANCHORED, &error, &offset, nullptr));
    if (!code_ || !limits_ || !found_) {
      refuse("cannot be read");
    }
    pcre2_set_match_limit(limits_.get(), most_steps);
  }

  bool matches(const std::string& module) {
    const int result = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                   module.size(), 0, 0, found_.get(), limits_.get());
    if (result < PCRE2_ERROR_NOMATCH) {
      refuse("takes too long to match");
    }
    return result >= 0;
  }

private:
  static constexpr std::uint32_t most_steps = 100'000;

  template <class Object>
  using owner = std::unique_ptr<Object, void (*)(Object*)>;

  [[noreturn]] void refuse(std::string_view problem) const {
    throw failure(
        errc::invalid_model,
        fmt::format("quantization_config has a pattern that {}: re:{:.200}", problem, pattern_));
  }

  std::string_view pattern_;  ///< In the config.
  owner<pcre2_code> code_{nullptr, pcre2_code_free};
  owner<pcre2_match_context> limits_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  owner<pcre2_match_data> found_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

const weight_scheme* module_patterns::scheme_of(const std::string& module) {
  if (config_.schemes.empty() || matches(config_.ignored, module)) {
    return nullptr;
  }
  const auto* likeliest = ranked_schemes(module).front();
  return likeliest->targets.empty() || matches(likeliest->targets, module) ? likeliest : nullptr;
}

std::vector<const weight_scheme*> module_patterns::ranked_schemes(const std::string& module) {
  std::vector<const weight_scheme*> ranked;
  for (const auto& scheme : config_.schemes) {
    ranked.push_back(&scheme);
  }
  const auto rank = [&](const weight_scheme* scheme) {
    return scheme->targets.empty() ? 1 : matches(scheme->targets, module) ? 0 : 2;
  };
  std::stable_sort(ranked.begin(), ranked.end(),
                   [&](const auto* left, const auto* right) { return rank(left) < rank(right); });
  return ranked;
}

bool module_patterns::matches(const std::vector<std::string>& patterns, const std::string& module) {
  const auto dotted = "." + module + ".";
  return std::any_of(patterns.begin(), patterns.end(), [&](const std::string& pattern) {
    if (!pattern.starts_with("re:")) {  // Whole components, so "mlp.gate" leaves "mlp.gate_proj".
      const bool may_match =
          pattern.find('*') != std::string::npos || module.find(pattern) != std::string::npos;
      return may_match && fnmatch(("*." + pattern + ".*").c_str(), dotted.c_str(), 0) == 0;
    }
    auto& compiled = compiled_[pattern];
    if (!compiled) {
      compiled = std::make_shared<expression>(std::string_view(pattern).substr(3));
    }
    return compiled->matches(module);
  });
}

}  // namespace troupe::worker
