#include <limits>
#include <set>

#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/request/sequence_specs.hpp"
#include "troupe/actors/tokenizer/request/validation.hpp"

namespace troupe::tokenizer::test {
namespace {

constexpr std::int32_t context_length = 100;

submit_sequences submission_for(generate_request request, std::int32_t context = context_length) {
  check_parameters(request, demo_options(), demo().vocab_size(), true);
  request.sampling.seed = request.sampling.seed.value_or(0);
  auto prompt = demo().encode({request.prompt, encoding_limit(context)});
  const auto max_tokens = fit_to_context(request.stop, context, prompt);
  return make_submission(request, prompt, max_tokens, sequence_id(7), demo());
}

generate_request of_length(std::size_t length, std::optional<std::int32_t> max_tokens = {}) {
  return {.prompt = token_prompt{tokens(length, 1)}, .stop = {.max_tokens = max_tokens}};
}

error refusal(const generate_request& request) {
  return failure_of([&] { submission_for(request); });
}

}  // namespace

BOOST_AUTO_TEST_SUITE(requests)

BOOST_AUTO_TEST_CASE(bad_values_name_their_field) {
  constexpr auto nan = std::numeric_limits<float>::quiet_NaN();
  constexpr auto infinity = std::numeric_limits<float>::infinity();
  const std::vector<std::pair<std::string, generate_request>> cases = {
      {"temperature", {.sampling = {.temperature = nan}}},
      {"temperature", {.sampling = {.temperature = infinity}}},
      {"temperature", {.sampling = {.temperature = -1}}},
      {"top_k", {.sampling = {.top_k = -1}}},
      {"top_p", {.sampling = {.top_p = -0.1F}}},
      {"top_p", {.sampling = {.top_p = nan}}},
      {"min_p", {.sampling = {.min_p = 1.5F}}},
      {"frequency_penalty", {.sampling = {.frequency_penalty = nan}}},
      {"presence_penalty", {.sampling = {.presence_penalty = -3}}},
      {"repetition_penalty", {.sampling = {.repetition_penalty = 0}}},
      {"logit_bias", {.sampling = {.logit_biases = {{1024, 1}}}}},
      {"logit_bias", {.sampling = {.logit_biases = {{1, -infinity}}}}},
      {"logit_bias", {.sampling = {.logit_biases = {{1, 1}, {1, 2}}}}},
      {"max_tokens", {.stop = {.max_tokens = -1}}},
      {"min_tokens", {.stop = {.max_tokens = 1, .min_tokens = 2}}},
      {"stop", {.stop = {.strings = {""}}}},
      {"stop", {.stop = {.strings = {"\xE2"}}}},
      {"stop", {.stop = {.strings = {std::string(1025, 'x')}}}},
      {"stop", {.stop = {.strings = std::vector<std::string>(65, "x")}}},
      {"stop", {.stop = {.shared_strings = std::make_shared<std::vector<std::string>>(1, "")}}},
      {"stop_token_ids", {.stop = {.tokens = {-1}}}},
      {"top_logprobs", {.logprobs = {.top = 1000000}}},
      {"logprob_start_len", {.logprobs = {.prompt_after = -1}}},
      {"n", {.samples = 0}},
      {"n", {.samples = 129}},
      {"cache_salt", {.cache_salt = std::string(max_cache_salt_bytes + 1, 'x')}},
      {"grammar",
       {.grammar = std::make_shared<output_grammar>(
            output_grammar{.text = std::string(max_grammar_bytes + 1, ' ')})}},
      {"window", {.window = 0}},
      {"prompt", {.prompt = text_prompt{}}},
      {"prompt", {.prompt = token_prompt{{-1}}}},
  };
  for (const auto& [field, request] : cases) {
    const auto fault = refusal(request);
    BOOST_TEST(fault.field == field);
    BOOST_TEST((fault.code == errc::invalid_request && mentions(fault, field)), fault.message);
  }
}

BOOST_AUTO_TEST_CASE(the_prompt_and_output_fit_the_context) {
  BOOST_TEST(submission_for(of_length(40)).spec.max_tokens == 60);
  BOOST_TEST(submission_for(of_length(40, 60)).spec.max_tokens == 60);
  BOOST_TEST(submission_for(of_length(100, 0)).spec.max_tokens == 0);

  BOOST_TEST(refusal(of_length(101, 0)).message ==
             "The prompt is too long: 101 tokens > 100 maximum. "
             "The input (101 tokens) is longer than the model's context length (100 tokens).");
  BOOST_TEST(refusal(of_length(40, 61)).message ==
             "This model's maximum context length is 100 tokens, but the request needs 101: 40 for "
             "the input and 61 for the output.");
  for (const auto& request : {of_length(100), of_length(1, std::numeric_limits<int>::max())}) {
    BOOST_TEST((refusal(request).code == errc::context_overflow));
  }
  BOOST_TEST(mentions(refusal({text_prompt{repeat("[EOS]", 150)}}), "(150 tokens)"));
  BOOST_TEST(mentions(refusal({text_prompt{repeat("[EOS]", 70000)}}), "(at least 65737 tokens)"));
  BOOST_TEST(mentions(refusal(of_length(100)), "prompt is too long: 100 tokens > 99 maximum"));

  auto generous = of_length(40, 32000);
  generous.stop.fit_max_tokens = true;
  BOOST_TEST(submission_for(generous).spec.max_tokens == 60);
}

BOOST_AUTO_TEST_CASE(each_sample_has_its_own_repeatable_seed) {
  auto request = of_length(3);
  request.samples = 8;
  request.cache_salt = "salt";
  request.tenant = "tenant";
  std::set<std::uint64_t> seeds;
  for (const std::uint64_t seed : {0ULL, 1ULL, 1ULL << 32U}) {
    request.sampling.seed = seed;
    const auto submission = submission_for(request);
    seeds.insert(submission.seeds.begin(), submission.seeds.end());
    BOOST_TEST((submission.spec.owner == cache_namespace{"tenant", "salt"}));
  }
  BOOST_TEST(seeds.size() == 24U);
  BOOST_TEST(submission_for(request).first_id.value() == 7U);
  BOOST_TEST(seeds.contains(submission_for(of_length(3)).seeds.at(0)));
}

BOOST_AUTO_TEST_CASE(stop_tokens_are_the_union) {
  auto request = of_length(3);
  request.stop.tokens = {5, im_end, 5};
  BOOST_TEST(submission_for(request).spec.stop_tokens == tokens({5, eos, im_end}));
  request.stop = {.tokens = {5}, .ignore_eos = true};
  BOOST_TEST(submission_for(request).spec.stop_tokens == tokens({5}));
}

BOOST_AUTO_TEST_CASE(a_top_p_of_zero_is_greedy) {
  auto request = of_length(3);
  request.sampling = {.temperature = 2, .top_p = 0};
  BOOST_TEST(submission_for(request).spec.sampling.temperature == 0);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
