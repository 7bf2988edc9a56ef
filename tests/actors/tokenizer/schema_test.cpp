// Which texts a schema or a regular expression admits. The end-to-end tests validate sampled
// replies with another implementation.
#include <boost/test/unit_test.hpp>

#include "grammar_walk.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"

namespace troupe::tokenizer::test {
namespace {

using texts = std::initializer_list<std::string_view>;

void check(const reply_grammar& wanted, texts admitted, texts refused) {
  BOOST_TEST_INFO_SCOPE(wanted.answer->text);
  grammar_walk walk(wanted);
  for (const auto text : admitted) {
    BOOST_TEST(walk.admits(text), "it refuses " << text);
  }
  for (const auto text : refused) {
    BOOST_TEST(!walk.admits(text), "it admits " << text);
  }
}

void check_schema(const char* schema, texts admitted, texts refused) {
  check(answer_of(grammar_kind::json_schema, schema), admitted, refused);
}

void check_regex(const char* regex, texts admitted, texts refused) {
  check(answer_of(grammar_kind::regex, regex), admitted, refused);
}

error refusal(grammar_kind kind, const std::string& text, bool strict = true) {
  return failure_of([&] { grammar_walk(answer_of(kind, text, strict)); });
}

}  // namespace

BOOST_AUTO_TEST_SUITE(schemas)

BOOST_AUTO_TEST_CASE(any_json_has_bounded_space_and_whole_characters) {
  const auto far = "[\n" + repeat(" ", 21) + "1]";
  check_schema(
      "{}", {"null", "-0.5e+10", R"({"a": [1, {}], "b":"\ud83d\ude00\n"})", "[\n  1,\n\t2\n]"},
      {"", " 1", "[1,]", "01", R"("\ud83d")", "\"a\nb\"", "[  1]", far, "\"<|tool_call_end|>\""});
}

BOOST_AUTO_TEST_CASE(a_string_with_a_length_has_escapes_and_no_control_characters) {
  check_schema(R"({"type": "string", "minLength": 2, "maxLength": 4})",
               {R"("ab")", R"("a\n")", R"("你好你好")", R"("\"\\")"},
               {R"("a")", R"("\n")", R"("abcde")", "\"a\tb\""});
  check_schema(R"({"type": "string", "maxLength": 524288})", {R"("one\ntwo \"2\"")"}, {});
  check_schema(R"({"type": "string", "maxLength": 0})", {R"("")"}, {R"("a")"});
}

BOOST_AUTO_TEST_CASE(each_string_has_its_own_limit_in_decoded_characters) {
  check_schema(R"({"type": "string", "minLength": 2, "maxLength": 8})",
               {R"("12345678")", R"("\n\"\\\t5678")", R"("1234567\ud83d\ude00")", R"("1234567你")"},
               {R"("1")", R"("123456789")", R"("12345678\n")", R"("\"\"\"\"56789")"});
  check_schema(R"({"prefixItems": [{"maxLength": 8}, {"maxLength": 9}, {"type": "string"}]})",
               {R"(["12345678","123456789","\n1234567890"])"},
               {R"(["123456789"])", R"(["","1234567890"])"});
}

BOOST_AUTO_TEST_CASE(no_random_string_passes_its_limit) {
  grammar_walk walk(answer_of(grammar_kind::json_schema, R"({"type": "string", "maxLength": 9})"));
  std::mt19937 random(1);
  tokens favourites;
  for (const auto* text : {"\\", "u", "d", "8", "c"}) {
    favourites.push_back(encode(text).front());
  }
  std::int64_t longest = 0;
  for (int trial = 0; trial < 200; ++trial) {
    const auto reply = decode(walk.random_reply(random, favourites).value());
    const auto text = jinja::from_json(reply, 0).value();
    longest = std::max(longest, std::ranges::count_if(text.as_bytes(), [](char byte) {
                         return (byte & 0xC0) != 0x80;
                       }));
  }
  BOOST_TEST(longest == 9);
}

BOOST_AUTO_TEST_CASE(a_pattern_is_sought_in_the_decoded_string_within_its_length) {
  check_schema(R"({"pattern": "^https?://"})", {R"("http://a\"b")", R"("https:\/\/")"},
               {R"(" http://")"});
  check_schema(R"({"pattern": "é.$"})", {R"("caféx")", R"("é\"")"},
               {R"("é"")", R"("é\n")", R"("éxx")"});
  check_schema(R"json({"pattern": "(^a$)|(^b)"})json", {R"("a")", R"("bc")"},
               {R"("ac")", R"("cb")"});
  check_schema(R"({"pattern": "^[a-z]+(-[0-9]+)*$", "minLength": 3, "maxLength": 5})",
               {R"("abc")", R"("a-1-2")"}, {R"("ab")", R"("abcde-")", R"("abcd-1")"});
}

BOOST_AUTO_TEST_CASE(bounds_at_the_edges_of_what_can_be_written) {
  check_schema(R"({"type": "number", "maximum": 1e30})", {"2", "-0.5"}, {"02", "1e31"});
  check_schema(R"({"type": "number", "minimum": 9007199254740993})", {"9007199254740995"},
               {"9007199254740992"});
  for (const auto* schema :
       {R"({"type": "number", "minimum": 1e-7, "maximum": 9e-7})",
        R"({"type": "number", "minimum": 0.12345678, "maximum": 0.12345678})"}) {
    BOOST_TEST(refusal(grammar_kind::json_schema, schema).message.find("minimum") !=
               std::string::npos);
  }
  BOOST_TEST(refusal(grammar_kind::json_schema, R"({"const": 123456789012345678901234567890})")
                 .message.find("const") != std::string::npos);
}

BOOST_AUTO_TEST_CASE(constants_are_compared_and_written_exactly) {
  check_schema(R"({"allOf": [{"enum": [[1], {"a": 0}, 2]}, {"enum": [[true], {"a": false}, 2]}]})",
               {"2"}, {"[1]", R"({"a": 0})"});
  BOOST_TEST(refusal(grammar_kind::choice, R"(["a\u0000b"])").message.ends_with("U+0000"));
}

BOOST_AUTO_TEST_CASE(a_reference_starts_from_the_nearest_id) {
  check_schema(R"({"$defs": {"x": {"type": "null"}}, "type": "array", "items": {
      "$id": "urn:inner", "$defs": {"x": {"type": "boolean"}}, "allOf": [{"$ref": "#/$defs/x"}]}})",
               {"[true]"}, {"[null]"});
}

BOOST_AUTO_TEST_CASE(formats) {
  check_schema(R"({"type": "string", "format": "date"})",
               {R"("2024-02-29")", R"("2000-02-29")", R"("2023-12-31")"},
               {R"("2023-02-29")", R"("1900-02-29")", R"("2024-04-31")"});
  check_schema(R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})",
               {R"("https://example.com:8443/a%20b?c=d#e")", R"("mailto:a@b.c")"},
               {R"("example.com")", R"("http://a b")"});
  check_schema(R"({"type": "string", "format": "email", "maxLength": 8})", {R"("a@b.org")"},
               {R"("abc@b.org")", R"("a@b")"});
  check_schema(R"({"type": "string", "format": "ipv6"})", {R"("::1")", R"("fe80::1:2")"},
               {R"("1::2::3")"});
  check_schema(R"({"type": "string", "format": "file-path"})", {R"("any text")"}, {"1"});
}

BOOST_AUTO_TEST_CASE(numbers_keep_their_bounds) {
  check_schema(
      R"({"type": "integer", "exclusiveMinimum": -2.5, "maximum": 10, "exclusiveMaximum": true})",
      {"-2", "9"}, {"-3", "10", "1.0"});
  check_schema(R"({"type": "integer", "minimum": 0, "maximum": 18446744073709552000})",
               {"9223372036854775807"}, {"-1"});
  check_schema(R"({"type": "number", "exclusiveMinimum": 0, "maximum": 1})",
               {"0.000001", "1", "1.0"}, {"0", "0.0", "1.01"});
  check_schema(R"({"type": "number", "minimum": 0.5, "maximum": 1.7976931348623157e308})",
               {"123456.75"}, {"0.4"});
  check_schema(R"({"type": "number", "multipleOf": 5, "minimum": -6, "maximum": 14})",
               {"-5", "0", "10"}, {"15", "3"});
}

BOOST_AUTO_TEST_CASE(constants_must_fit_the_keywords_beside_them) {
  check_schema(R"({"type": "string", "enum": ["a", "bcd", 1, null], "minLength": 2})", {R"("bcd")"},
               {R"("a")", "1", "null"});
  check_schema(R"({"allOf": [{"enum": [1, true, {"a": [2]}]}, {"enum": [true, {"a": [2]}]}]})",
               {"true", R"({"a": [2]})"}, {"1"});
}

BOOST_AUTO_TEST_CASE(optional_members_come_in_any_order_and_once) {
  const auto* schema =
      R"({"properties": {"a": {}, "b": {}, "c": {}, "d": {}}, "required": ["b", "d"]})";
  check_schema(schema, {R"({"b":1,"d":1})", R"({"b":1,"c":1,"d":1,"a":1})"},
               {"{}", R"({"b":1})", R"({"d":1,"b":1})", R"({"a":1,"b":1,"a":1,"d":1})",
                R"({"b":1,"d":1,"e":1})"});
  const auto* many =
      R"({"properties": {"a": {}, "b": {}, "c": {}, "d": {}, "e": {}, "f": {}, "g": {}}})";
  check_schema(many, {"{}", R"({"a":1,"g":1})"}, {R"({"g":1,"a":1})"});
  check(answer_of(grammar_kind::json_schema, many, false), {R"({"g":1,"a":1})"}, {});
}

BOOST_AUTO_TEST_CASE(unlisted_members_cannot_stand_in_for_listed_ones) {
  check_schema(
      R"({"properties": {"ab": {"type": "null"}}, "additionalProperties": {"type": "integer"}})",
      {R"({"ab": null, "a": 1, "abc": 2})"},
      {R"({"ab": 1})", R"({"a\u0062": 1})", R"({"x": null})"});
  check_schema(R"({"patternProperties": {"^x-": {"type": "null"}}, "minProperties": 1})",
               {R"({"x-a": null})"}, {"{}", R"({"x-a": 1})"});
  check_schema(R"({"propertyNames": {"enum": ["a"]}, "required": ["a"]})", {R"({"a": 1})"},
               {"{}", R"({"a": 1, "b": 1})"});
  check_schema(R"({"properties": {"a": {}, "b": false}})", {R"({"a": 1})"}, {R"({"b": 1})"});
}

BOOST_AUTO_TEST_CASE(arrays_and_tuples) {
  check_schema(R"({"items": {"type": "integer"}, "minItems": 2, "maxItems": 3})",
               {"[1,2]", "[1, 2, 3]"}, {"[]", "[1]", "[1,2,3,4]"});
  for (const auto* tuple :
       {R"({"prefixItems": [{"const": 1}, {"const": 2}], "items": false})",
        R"({"items": [{"const": 1}, {"const": 2}], "additionalItems": false})"}) {
    check_schema(tuple, {"[]", "[1]", "[1,2]"}, {"[2]", "[1,2,3]"});
  }
}

BOOST_AUTO_TEST_CASE(keywords_beside_references_and_alternatives_hold) {
  check_schema(
      R"({"$defs": {"a/b": {"type": "integer", "maximum": 5}}, "$ref": "#/$defs/a~1b", "minimum": 4})",
      {"4", "5"}, {"3", "6"});
  check_schema(
      R"({"properties": {"a": {"const": 1}, "b": {"const": 2}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})",
      {R"({"a":1})", R"({"b":2})"}, {"{}", R"({"a":2})"});
  check_schema(
      R"({"allOf": [{"properties": {"a": {}}, "additionalProperties": false}, {"properties": {"b": {}}}]})",
      {R"({"a":1})"}, {R"({"b":1})"});
  check_schema(R"({"properties": {"next": {"$ref": "#"}}})", {R"({"next":{"next":{}}})"},
               {R"({"next":1})"});
  check_schema(
      R"({"type": "object", "required": ["k"], "oneOf": [{"properties": {"k": {"const": 1}}}, {"properties": {"k": {"const": 2}}}]})",
      {R"({"k":2})"}, {R"({"k":3})"});
}

BOOST_AUTO_TEST_CASE(a_keyword_that_is_not_enforced_is_named_unless_the_schema_is_loose) {
  for (const auto& [keyword, schema] :
       {std::pair{"uniqueItems", R"({"type": "array", "uniqueItems": true})"},
        {"contains", R"({"contains": {}})"},
        {"not", R"({"not": {"type": "null"}})"},
        {"if", R"({"if": {}, "then": {}})"},
        {"oneOf", R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})"},
        {"multipleOf", R"({"multipleOf": 0.1})"},
        {"multipleOf", R"({"type": "integer", "multipleOf": 3})"},
        {"dependentRequired", R"({"dependentRequired": {"a": ["b"]}})"},
        {"unevaluatedProperties", R"({"unevaluatedProperties": false})"},
        {"minProperties", R"({"minProperties": 2})"},
        {"maxProperties", R"({"maxProperties": 2})"},
        {"patternProperties", R"({"patternProperties": {"a": {}, "b": {}}})"},
        {"$ref", R"({"$ref": "other.json#/a"})"},
        {"$ref", R"({"$ref": "#anchor"})"},
        {"type", R"({"type": "text"})"},
        {"lookaround", R"json({"pattern": "(?!a)"})json"},
        {"format", R"({"pattern": "^2024", "format": "date"})"},
        {"minLength", R"({"minLength": 100000})"},
        {"maxLength", R"({"pattern": "^(\\S+\\s+){0,99}$", "maxLength": 999})"},
        {"a schema", R"({"properties": {"a": "string"}})"}}) {
    const auto refused = refusal(grammar_kind::json_schema, schema);
    BOOST_TEST((refused.field == "grammar" && mentions(refused, keyword)),
               schema << ": " << refused.message);
    BOOST_TEST(refusal(grammar_kind::json_schema, schema, false).message == "no failure");
  }
}

BOOST_AUTO_TEST_CASE(a_schema_that_nothing_fits_is_refused) {
  for (const auto* schema :
       {"false", R"({"enum": []})", R"({"type": "integer", "minimum": 5, "maximum": 4})",
        R"({"type": "number", "minimum": 5, "exclusiveMaximum": 5})",
        R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})",
        R"({"required": ["a"], "additionalProperties": false})"}) {
    BOOST_TEST(refusal(grammar_kind::json_schema, schema).message == "no answer fits the grammar",
               schema);
  }
  BOOST_TEST(mentions(refusal(grammar_kind::json_schema, "{\"a\": oops}"), "not JSON"));
}

BOOST_AUTO_TEST_CASE(regular_expressions) {
  check_regex(R"((?:red|grün|青) [A-Z]{2}-\d{2,}?)", {"青 AB-12", "grün ZZ-1234"},
              {"red AB-1", "red AB-12 "});
  check_regex(R"([^\s\]-][\w-]\.{,2}a{b}\u00e9\x41)", {"x-a{b}éA", "x_..a{b}éA"},
              {"]-a{b}éA", "x-...a{b}éA"});
  check_regex("(?<n>a*)*b|", {"", "b", "aab"}, {"a"});
  check_regex(".+", {"a b"}, {"a\nb"});
  for (const auto& [regex, cause] : {std::pair{"(a", "not closed"},
                                     {"a)", "closes nothing"},
                                     {"[a", "not closed"},
                                     {"[z-a]", "out of order"},
                                     {"a{2,1}", "out of order"},
                                     {"*a", "nothing to repeat"},
                                     {"(a)\\1", "\\1"},
                                     {"\\p{L}", "\\p"},
                                     {"(?i)a", "flag"},
                                     {"a\\", "backslash"},
                                     {"((a{1,100}){1,100}){1,100}", "65536 parts"},
                                     {"a^b", "no answer fits"}}) {
    BOOST_TEST(mentions(refusal(grammar_kind::regex, regex), cause), regex);
  }
  BOOST_TEST(mentions(refusal(grammar_kind::regex, repeat("(", 100000)), "nested"));
}

BOOST_AUTO_TEST_CASE(choices_ebnf_and_structural_tags) {
  check(answer_of(grammar_kind::choice, R"(["a.c", "say \"hi\"\n", "✅"])"),
        {"a.c", "say \"hi\"\n", "✅"}, {"abc", "a"});
  check(answer_of(grammar_kind::ebnf, R"(root ::= "<|tool_call_end|>" [0-9]+)"),
        {"<|tool_call_end|>12"}, {"12"});
  check(
      answer_of(grammar_kind::structural_tag,
                R"({"type": "structural_tag", "format": {"type": "const_string", "value": "hi"}})"),
      {"hi"}, {"h"});
  BOOST_TEST(refusal(grammar_kind::ebnf, "root ::= missing").message ==
             "the grammar is not valid: EBNF parser error at line 1, column 10: Rule \"missing\" "
             "is not defined");
  BOOST_TEST(refusal(grammar_kind::structural_tag, "{}").field == "grammar");
  BOOST_TEST(refusal(grammar_kind::choice, "[1]").field == "grammar");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::tokenizer::test
