#include "troupe/config/support/json.hpp"

#include <limits>
#include <random>

#include <boost/test/unit_test.hpp>

#include "troupe/config/support/utf8.hpp"
#include "troupe/server/json/writer.hpp"
#include "troupe/tests/support/expect_failure.hpp"

namespace troupe::json {
namespace {

using testing::fails_with;

template <class T>
std::string written(const T& content) {
  return writer().value(content).take();
}

std::string string_in(const std::string& quoted) {
  return std::string(document(R"({"a":)" + quoted + "}", 8).root()["a"].string());
}

BOOST_AUTO_TEST_SUITE(json_text)

BOOST_AUTO_TEST_CASE(the_writer_places_commas) {
  writer list;
  list.value(1).value("{:[");
  writer out;
  out.begin_object().key("a").begin_array().raw(list.text()).raw("").null().end_array();
  out.field("b", std::optional<int>()).field("c", std::vector<int>{}).end_object();
  BOOST_TEST(out.take() == R"({"a":[1,"{:[",null],"b":null,"c":[]})");
}

BOOST_AUTO_TEST_CASE(floats_stay_floats_and_are_always_finite) {
  BOOST_TEST(written(0.F) == "0.0");
  BOOST_TEST(written(-0.1F) == "-0.1");
  BOOST_TEST(written(-std::numeric_limits<float>::infinity()) == "-9999.0");
  BOOST_TEST(written(std::numeric_limits<double>::quiet_NaN()) == "-9999.0");
}

BOOST_AUTO_TEST_CASE(a_string_stays_on_one_line) {
  BOOST_TEST(written("a\n\r\"\\\xE2\x80\xA8") == R"("a\n\r\"\\\u2028")");
}

BOOST_AUTO_TEST_CASE(each_broken_character_becomes_one_replacement) {
  BOOST_TEST(written("\xE2\x9C\x85\x85ok\xE2\x9C") == "\"✅\uFFFDok\uFFFD\"");
  BOOST_TEST(written("\xED\xA0\x80") == "\"\uFFFD\uFFFD\uFFFD\"");
}

BOOST_AUTO_TEST_CASE(any_bytes_give_json_and_valid_text_comes_back) {
  constexpr std::string_view alphabet =
      "a\"\\\n\x01\x80\x85\x9C\xA8\xBF\xC2\xE0\xE2\xED\xF0\xF4\xFF";
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    std::string bytes(random() % 7, ' ');
    for (char& byte : bytes) {
      byte = alphabet[random() % alphabet.size()];
    }
    BOOST_REQUIRE((string_in(written(bytes)) == bytes) == is_valid_utf8(bytes));
  }
}

BOOST_AUTO_TEST_CASE(lone_surrogates_are_repaired_and_pairs_are_kept) {
  BOOST_TEST(string_in(R"("\ud83d \ud83c\udf89 \udc00 \\ud83d")") == "\uFFFD 🎉 \uFFFD \\ud83d");
  BOOST_TEST(fails_with("not valid JSON", [] { string_in(R"("\ud8")"); }));
}

BOOST_AUTO_TEST_CASE(the_depth_limit_is_exact) {
  BOOST_TEST(document(R"({"a":[[1]]})", 3).root()["a"].dump() == "[[1]]");
  BOOST_TEST(fails_with("deeper than 3", [] { const document deep(R"({"a":[[[1]]]})", 3); }));
}

BOOST_AUTO_TEST_CASE(a_refusal_names_the_path) {
  const document parsed(R"({"a":[{"b":1.5,"c":null,"d":1e39,"e":3.0,"f":[1,"2"]}]})", 8);
  const auto item = parsed.root()["a"].front();
  BOOST_TEST(item["e"].integer() == 3);
  BOOST_TEST(item["c"]["deeper"].integer_or(7) == 7);
  BOOST_TEST(fails_with("a[0].b must be an integer", [&] { item["b"].integer(); }));
  BOOST_TEST(fails_with("a[0].b must be an object", [&] { item["b"]["x"]; }));
  BOOST_TEST(fails_with("a[0].c is required", [&] { item["c"].string(); }));
  BOOST_TEST(fails_with("a[0].d is out of range", [&] { item["d"].real(); }));
  BOOST_TEST(fails_with("entry 1 is not one", [&] { item["f"].token_ids(); }));
  BOOST_TEST(fails_with("more than the 1 entries", [&] { item["f"].items(1); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::json
