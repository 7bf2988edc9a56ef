#include <fstream>
#include <iterator>

#include <boost/test/unit_test.hpp>
#include <sys/mman.h>

#include "troupe/server/options/command_line.hpp"
#include "troupe/server/options/config_file.hpp"
#include "troupe/server/options/flags.hpp"
#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::server {
namespace {

using testing::fails_with;

using key_list = std::vector<std::string>;

command_line parse(const std::vector<std::string_view>& arguments, const char* value = nullptr,
                   std::string_view variable = "TROUPE_API_KEY") {
  return parse_command_line(
      arguments, [&](std::string_view name) { return name == variable ? value : nullptr; });
}

auto is_refused(const std::vector<std::string_view>& arguments, std::string_view part) {
  return fails_with(part, [&] { parse(arguments); });
}

std::string flattened(const std::string& config) {
  std::string text;
  for (const auto& entry : parse_config(config)) {
    text += entry.key + "=";
    for (const auto& value : entry.values) {
      text += "<" + value + ">";
    }
  }
  return text;
}

std::string read_file(const char* path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

BOOST_AUTO_TEST_SUITE(options)

BOOST_AUTO_TEST_CASE(the_peers_flags_size_the_host_tier) {
  const auto engine = [](const std::vector<std::string_view>& arguments) {
    return parse(arguments).options.engine;
  };
  BOOST_TEST(engine({"--enable-hierarchical-cache"}).hicache_ratio.value() == 2);
  BOOST_TEST(engine({"--hicache-ratio=3", "--enable-hierarchical-cache"}).hicache_ratio.value() ==
             3);
  BOOST_TEST(engine({"--hicache-size=100"}).host_cache_memory.value() == 100'000'000'000);
  BOOST_TEST(!engine({"--hicache-size=0", "--hicache-write-policy=write_back"}).host_cache_memory);
  BOOST_TEST(engine({"--kv-offloading-size=1", "--tp=2"}).host_cache_memory.value() == 512 << 20);
  BOOST_TEST(is_refused({"--kv-offloading-backend=lmcache"}, "Troupe's own"));
}

BOOST_AUTO_TEST_CASE(the_peers_flags_choose_the_drafts) {
  const auto sglang = parse({"--speculative-algorithm=NEXTN", "--speculative-num-steps=3",
                             "--speculative-eagle-topk=1", "--speculative-num-draft-tokens=6"});
  BOOST_TEST((sglang.options.engine.speculative_algorithm == draft_source::head));
  BOOST_TEST(sglang.options.engine.speculative_num_steps.value() == 3);
  const auto drafts = [](std::string_view flag, std::string_view value) {
    return parse({flag, value}).options.engine.speculative_num_steps;
  };
  BOOST_TEST(drafts("--speculative-num-draft-tokens", "4").value() == 3);
  BOOST_TEST(drafts("--speculative-num-draft-tokens", "16").value() == 7);
  BOOST_TEST(
      drafts("--speculative-config", R"({"method": "qwen3_next_mtp", "num_speculative_tokens": 2})")
          .value() == 2);
  BOOST_TEST(
      !drafts("--speculative-config", R"({"method": "suffix", "num_speculative_tokens": 32})"));
  BOOST_TEST(is_refused({"--speculative-config", R"({"method": "eagle3"})"}, "no second model"));
  BOOST_TEST(is_refused({"--speculative-draft-model-path=x"}, "no second model"));
}

BOOST_AUTO_TEST_CASE(the_peers_config_of_events_is_read_as_they_read_it) {
  const auto events = [](std::string_view config) {
    return parse({"--kv-events-config", config}).options.kv_events;
  };
  BOOST_TEST(events(R"({"publisher": "zmq"})").endpoint == "tcp://127.0.0.1:5557");
  BOOST_TEST(events(R"({"enable_kv_cache_events": true})").enabled);
  BOOST_TEST(!events(R"({"publisher": "zmq", "enable_kv_cache_events": false})").enabled);
  BOOST_TEST(!events(R"({"publisher": "zmq", "endpoint": "tcp://*:1"})").connects);
  BOOST_TEST(events(R"({"publisher": "zmq", "endpoint": "tcp://router:1"})").connects);
  BOOST_TEST(is_refused({"--kv-events-config", "{}"}, "publisher"));
}

BOOST_AUTO_TEST_CASE(flags_are_read_in_every_spelling) {
  const auto options = parse({"folder", "--port=0", "--cache_memory", "24MiB", "--max-model-len",
                              "512", "--disable-radix", "--mla-path", "one_shot",
                              "--detach-step-actors=false", "--allow-origin", "https://a.test/"})
                           .options;
  BOOST_TEST(options.engine.model_path == "folder");
  BOOST_TEST(options.port == 0);
  BOOST_TEST(options.engine.cache_memory.value() == 24 << 20);
  BOOST_TEST(options.engine.context_length.value() == 512);
  BOOST_TEST(options.engine.disable_radix_cache);
  BOOST_TEST((options.engine.mla_path == mla_path::one_shot));
  BOOST_TEST(!options.engine.detach_step_actors);
  BOOST_TEST(options.allowed_origins.at(0) == "https://a.test");
}

BOOST_AUTO_TEST_CASE(a_mistake_names_its_flag) {
  BOOST_TEST(is_refused({"--prot", "1"}, "no flag --prot"));
  BOOST_TEST(is_refused({"--max-st", "1"}, "--max-stop-string-bytes --max-stop-strings"));
  BOOST_TEST(is_refused({"--port", "70000"}, "--port must be an integer from 0 to 65535"));
  BOOST_TEST(is_refused({"--port", "--host", "x"}, "--port needs a value"));
  BOOST_TEST(is_refused({"--device", "tpu"}, "auto|cpu|cuda"));
  BOOST_TEST(is_refused({"--drain-timeout", "nan"}, "--drain-timeout must be a number"));
  BOOST_TEST(is_refused({"--api-key", ""}, "--api-key must not be empty"));
  BOOST_TEST(is_refused({"--allow-origin", "a.test"}, "such as https://"));
}

BOOST_AUTO_TEST_CASE(flags_take_what_the_engine_takes) {
  BOOST_TEST(is_refused({"--max-queued-requests", "0"}, "from 1 to"));
  BOOST_TEST(is_refused({"--context-length", "1"}, "from 2 to"));
  BOOST_TEST(is_refused({"--max-num-seqs", "4097"}, "from 1 to 4096"));
  BOOST_CHECK_NO_THROW(validate(parse({"--max-stop-strings", "0"}).options.engine));
}

BOOST_AUTO_TEST_CASE(only_fp8_asks_for_rounding) {
  const auto given = [](const char* name) {
    return parse({"--quantization", name}).options.engine.quantization;
  };
  BOOST_TEST((given("fp8") == quantization::fp8));
  BOOST_TEST((given("moe_wna16") == quantization::none));
  BOOST_TEST(is_refused({"--quantization", "bitsandbytes"}, "bitsandbytes"));
}

BOOST_AUTO_TEST_CASE(foreign_flags_are_noted_or_refused) {
  BOOST_TEST(parse({"--trust-remote", "--dtype", "bfloat16"}).notes.size() == 2U);
  BOOST_TEST(is_refused({"--dtype", "float16"}, "--dtype float16 is not supported: activations"));
  BOOST_TEST(is_refused({"--allow-auto-truncate"}, "never shortens"));
}

BOOST_AUTO_TEST_CASE(the_command_line_overrides_the_environment) {
  BOOST_TEST(parse({}, "first").options.api_keys == key_list{"first"});
  const auto overridden = parse({"--api-key", "second"}, "first");
  BOOST_TEST(overridden.options.api_keys == key_list{"second"});
  BOOST_TEST(overridden.notes.at(0).find("command line replace") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(several_keys_are_read_and_none_is_split) {
  const auto keys = [](const command_line& parsed) { return parsed.options.api_keys; };
  const key_list both{"a", "b"};
  BOOST_TEST(keys(parse({"--api-key", "a", "--api-key=b", "--api-key", "a"})) == both);
  BOOST_TEST(keys(parse({}, "a, b", "TROUPE_API_KEYS")) == both);
  BOOST_TEST(keys(parse({}, "a\r\nb\r\n", "TROUPE_API_KEYS")) == both);
  BOOST_TEST(keys(parse({"--api-key", "a,b c"})) == key_list{"a,b c"});
  BOOST_TEST(keys(parse({}, "a,b c\n")) == key_list{"a,b c"});
  BOOST_TEST(fails_with("line break", [] { parse({}, "a\nb"); }));
  for (const auto* list : {"", ",", "a,,b"}) {
    BOOST_TEST(fails_with("must not be empty", [&] { parse({}, list, "TROUPE_API_KEYS"); }));
  }
}

BOOST_AUTO_TEST_CASE(words_after_a_key_are_keys_only_if_they_can_be_nothing_else) {
  const std::string first(16, 'a');
  const std::string second(16, 'b');
  BOOST_TEST(parse({"--api-key", first, second, "--port", "1"}).options.api_keys ==
             (key_list{first, second}));
  BOOST_TEST(is_refused({"--api-key", "open", "sesame"}, "argument 3 may be another key"));
  BOOST_TEST(is_refused({"--api-key", "Bearer", first}, "repeat --api-key"));
  BOOST_TEST(is_refused({"--api-key", first, "Qwen/Qwen3.5-27B-FP8"}, "repeat --api-key"));
  BOOST_TEST(is_refused({"--admin-api-key", first, second}, "argument 3 is neither"));
}

BOOST_AUTO_TEST_CASE(keys_are_not_published) {
  json::writer out;
  write_public_options(out, parse({"--api-key", "MARK", "--admin-api-key", "MARK"}).options);
  BOOST_TEST(out.text().find("MARK") == std::string_view::npos);
  BOOST_TEST(out.text().find(R"("disable_radix_cache":false)") != std::string_view::npos);
}

BOOST_AUTO_TEST_CASE(a_config_file_is_flat_yaml) {
  BOOST_TEST(flattened("\xEF\xBB\xBF---\r\n# note\r\na: x#y # note\r\nb_c: 'p # q'\r\nd: null") ==
             "a=<x#y>b_c=<p # q>d=");
  BOOST_TEST(flattened("a: [x, \"y,z\"]\nb:\n  - http://h:1\n  - v\nc: []") ==
             "a=<x><y,z>b=<http://h:1><v>c=");
  for (const auto* text :
       {"a: 1\n- 2", "a: 'x", "a: 'x\n", "a: [x", "a = 1", "a: [[1]]", ",", "a: 1\n---\n,"}) {
    BOOST_TEST(fails_with("line ", [&] { parse_config(text); }), text);
  }
}

BOOST_AUTO_TEST_CASE(other_servers_forms_of_values_are_read) {
  const auto options = parse({"--context-length", "4K", "--max-num-seqs", "1k", "--cuda-graph-bs",
                              "1", "2", "--watchdog-timeout", "30.0"})
                           .options.engine;
  BOOST_TEST(options.context_length.value() == 4096);
  BOOST_TEST(options.max_running_requests == 1000);
  BOOST_TEST(options.watchdog_timeout == 30);
  BOOST_TEST(is_refused({"--port", "1.5"}, "must be an integer"));
  BOOST_TEST(is_refused({"--chunked-prefill-size", "-1"}, "memory is taken at the start"));
}

server_options configured(std::string_view text, std::vector<std::string_view> arguments = {}) {
  const int file = memfd_create("config", 0);
  const auto path = std::string("/proc/self/fd/").append(std::to_string(file));
  std::ofstream(path) << text;
  arguments.insert(arguments.end(), {"--config", path});
  return parse(arguments).options;
}

BOOST_AUTO_TEST_CASE(no_slip_leaves_the_server_open_or_shows_a_key) {
  for (const auto* text :
       {"api-key:", "api-key: null", "api-key: #MARK", "api-key: []", "admin_api_key: []"}) {
    BOOST_TEST(fails_with("must not be empty", [&] { configured(text); }));
  }
  BOOST_TEST(configured("port: 1\rapi-key: k\r").api_keys == key_list{"k"});
  for (const auto* text : {"api-key: [a, b]", "api-key:\n- a\n- b", "api-key: a\napi_key: b"}) {
    BOOST_TEST(configured(text).api_keys == (key_list{"a", "b"}));
  }
  BOOST_TEST(configured("api-key: a, b").api_keys == key_list{"a, b"});
  BOOST_TEST(fails_with("takes one value", [] { configured("admin-api-key: [a, b]"); }));
  for (const auto* text :
       {"# note\rapi-key: k", "api-key:\n  k", "api-key: |\n  k\n", "port: 1\n---\napi-key: k"}) {
    BOOST_TEST(configured(text).api_keys == key_list{"k"}, text);
  }
  for (const auto* text :
       {"api-key:\u00A0MARK", "api-key:MARK", "api-key:MARK: a", "api-key = MARK", "MARK",
        "api-key: &MARK a", "api-key: !MARK a", "api-key: *MARK", "api-key: {MARK}",
        "api-key: \"\\MARK\"", "api-key: [a, ~]", "api-key:\n  MARK\n  other",
        "host:\n  api-key: MARK", "host: 'a\napi-key: MARK\n", "host: a\n  api-key: MARK",
        "host: |\n  a\n  api-key: MARK\n"}) {
    std::string message;
    try {
      configured(text);
    } catch (const failure& refused) {
      message = refused.what();
    }
    BOOST_TEST(message.find(": line ") != std::string::npos, text);
    BOOST_TEST(message.find("MARK") == std::string::npos, message);
  }
  BOOST_TEST(is_refused({"--api-key MARK"}, "--api-key and its value must be two arguments"));
}

BOOST_AUTO_TEST_CASE(lists_in_a_config_file_are_whole_and_can_be_overridden) {
  BOOST_TEST(configured("gpu-ids: [2, 3]").engine.gpu_ids == (std::vector{2, 3}));
  BOOST_TEST(configured("allow-origin: ['*', 'http://a']").allowed_origins.size() == 2U);
  BOOST_TEST(configured("allow-origin: ['*']", {"--allow-origin", "http://a"}).allowed_origins ==
             std::vector<std::string>{"http://a"});
}

BOOST_AUTO_TEST_CASE(the_docs_name_every_flag) {
  const auto expect_in = [](const std::string& page, const std::vector<flag>& flags) {
    for (const auto& each : flags) {
      const auto name = "`--" + std::string(each.names.front()) + "`";
      BOOST_TEST(page.find(name) != std::string::npos, name << " is not documented");
    }
  };
  server_options defaults;
  for (const auto& group : flags_of(defaults)) {
    expect_in(read_file("docs/configuration.md"), group.flags);
  }
  std::vector<std::string> notes;
  expect_in(read_file("docs/migrating.md"), foreign_flags(notes));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::server
