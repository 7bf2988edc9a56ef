#include "troupe/actors/worker/weights/module_patterns.hpp"

#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::worker {
namespace {

bool ignores(const std::string& pattern, const std::string& module) {
  const quantization_config config{.schemes = {{storage::fp8}}, .ignored = {pattern}};
  return module_patterns(config).scheme_of(module) == nullptr;
}

BOOST_AUTO_TEST_SUITE(weights)

BOOST_AUTO_TEST_CASE(a_listed_name_matches_whole_components) {
  BOOST_TEST(ignores("mlp.gate", "model.layers.0.mlp.gate"));
  BOOST_TEST(!ignores("mlp.gate", "model.layers.0.mlp.gate_proj"));
  BOOST_TEST(!ignores("model.layers.1", "model.layers.10.mlp.up_proj"));
  BOOST_TEST(ignores("model.layers.*.self_attn*", "model.layers.3.self_attn.q_proj"));
}

BOOST_AUTO_TEST_CASE(an_expression_is_anchored_at_its_start_alone) {
  BOOST_TEST(ignores("re:.*attn", "model.layers.3.self_attn.q_proj"));
  BOOST_TEST(!ignores("re:attn", "model.layers.3.self_attn.q_proj"));
  BOOST_TEST(testing::fails_with("cannot be read: re:(", [] { ignores("re:(", "lm_head"); }));
}

BOOST_AUTO_TEST_CASE(an_expression_may_use_what_python_has) {
  BOOST_TEST(ignores("re:.*(?<!shared_)experts", "mlp.experts.0.up_proj"));
  BOOST_TEST(!ignores("re:.*(?<!shared_)experts", "mlp.shared_experts.up_proj"));
  BOOST_TEST(ignores("re:(?i).*MLP", "model.layers.0.mlp.up_proj"));
}

BOOST_AUTO_TEST_CASE(an_expression_neither_hangs_nor_overflows_the_stack) {
  const std::string module = "model.language_model.layers.10.mlp.experts.100.up_proj";
  BOOST_TEST(testing::fails_with("too long", [&] { ignores("re:(.*)*[xy]$", module); }));
  const auto nested = "re:" + std::string(30'000, '(') + std::string(30'000, ')');
  BOOST_TEST(testing::fails_with("cannot be read", [&] { ignores(nested, module); }));
}

BOOST_AUTO_TEST_CASE(a_scheme_that_names_a_module_comes_before_one_for_all) {
  const quantization_config config{
      .schemes = {{storage::fp8}, {.storage = storage::compressed_int4, .targets = {"experts"}}}};
  module_patterns patterns(config);
  BOOST_TEST(patterns.scheme_of("mlp.experts.0.up_proj") == &config.schemes.back());
  BOOST_TEST(patterns.scheme_of("mlp.shared_experts.up_proj") == &config.schemes.front());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
