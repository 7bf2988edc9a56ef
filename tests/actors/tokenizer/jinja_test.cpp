#include <boost/test/unit_test.hpp>

#include "fixtures.hpp"
#include "troupe/actors/tokenizer/jinja/compiled_template.hpp"
#include "troupe/actors/tokenizer/jinja/notation.hpp"
#include "troupe/tests/support/model_copy.hpp"

namespace troupe::jinja {
namespace {

using tokenizer::test::repeat;

/// The output with «» around what was given, or the fault with its line.
std::string outcome(std::string_view source, std::int64_t steps = 100000) {
  static const auto variables = from_json(R"({"a": " x<y ", "d": {"k\n": ["v"]}})", 1).value();
  try {
    const auto output = compiled_template(source).render(variables, steps);
    std::string marked;
    output.for_each_run(output.bytes(), [&](std::string_view run, origin source_of_run) {
      marked += source_of_run == template_origin ? std::string(run) : "«" + std::string(run) + "»";
    });
    return marked;
  } catch (const fault& thrown) {
    return std::to_string(thrown.line) + ": " + thrown.what();
  }
}

}  // namespace

BOOST_AUTO_TEST_SUITE(templates)

BOOST_AUTO_TEST_CASE(output_is_that_of_transformers) {
  const auto records = testing::model_copy("tests/text_models").read("records.json");
  const auto record = from_json(records, 1).value().find("jinja");
  const auto outputs = record.find("outputs");
  BOOST_TEST(outputs.as_dict().size() > 50U);
  for (const auto& [source, expected] : outputs.as_dict()) {
    BOOST_TEST_CONTEXT(source.as_bytes()) {
      const compiled_template compiled(source.as_bytes());
      if (expected.is(kind::none)) {
        BOOST_CHECK_THROW(compiled.render(record.find("variables")), fault);
      } else {
        BOOST_TEST(compiled.render(record.find("variables")).bytes() == expected.as_bytes());
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(given_bytes_stay_marked_through_every_operation) {
  for (const auto& [expression, expected] : std::vector<std::pair<std::string, std::string>>{
           {"'<' + a ~ '>'", "<« x<y »>"},
           {"('b' ~ a) | trim | upper", "B« X<Y»"},
           {"('[' ~ a ~ ']')[::-1]", "]« y<x »["},
           {"('[' ~ a ~ ']')[2:] * 2", "«x<y »]«x<y »]"},
           {"a.split('<') | join('|')", "« x»|«y »"},
           {"a | replace('<', '>') ~ 'o-o'.replace('-', a[1])", "« x»>«y »o«x»o"},
           {"d | tojson", R"({"«k\n»": ["«v»"]})"},
           {"d", R"({'«k\n»': ['«v»']})"},
           {"d | first | indent(1, true)", " «k»\n"},
           {"a | list | sort | last", "«y»"},
           {"strftime_now(a)", "« x<y »"}}) {
    BOOST_TEST(outcome("{{ " + expression + " }}") == expected);
  }
  BOOST_TEST(
      outcome("{% macro m(t) %}({{ t }}){% endmacro %}{% set s %}{{ m(a) }}{% endset %}{{ s }}") ==
      "(« x<y »)");
}

BOOST_AUTO_TEST_CASE(what_is_not_supported_is_refused_unreached_and_with_its_line) {
  for (const auto& [source, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{{ lipsum() }}", "function lipsum"},
           {"{{ a | int(base=2) }}", "argument base of int"},
           {"{{ a.strip('a', 1) }}", "at most 1"},
           {"{{ '%s' % a }}", "formatting"},
           {"{{ 2 ** 3 }}", "**"},
           {"{{ 1 < 2 < 3 }}", "chain"},
           {"{{ loop.depth }}", "loop.depth"},
           {"{{ 99999999999999999999 }}", "out of range"},
           {"{{ '\\ud800' }}", "no character"},
           {"{% include 'x' %}", "tag include"},
           {"{% break %}", "tag break"},
           {"{% for x in a recursive %}{% endfor %}", "recursive"},
           {"{% for x in a %}", "tag endif"},
           {"{{ a b }}", "not 'b'"},
           {"{{ 'a }}", "not closed"},
           {"{# a", "not closed"},
           {"{{ " + repeat("(", 9999) + " }}", "nested"},
           {"{{ a" + repeat(" + a", 9999) + " }}", "nested"},
           {repeat("{% if a %}", 9999), "nested"}}) {
    const auto fault = outcome("\r\n{% if false %}\n" + source + "{% endif %}");
    BOOST_TEST((fault.starts_with("3: ") && fault.find(cause) != std::string::npos),
               cause << ": " << fault);
  }
  BOOST_TEST(outcome("{% if a %}\n") == "1: the template ends where endif is needed");
}

BOOST_AUTO_TEST_CASE(a_builtin_that_is_lacking_fails_inside_a_condition_only_when_reached) {
  for (const auto& [use, cause] : std::vector<std::pair<std::string, std::string>>{
           {"a | wordwrap(3)", "the filter wordwrap"},
           {"a is callable", "the test callable"},
           {"a.append(1)", "the method append"},
           {"a | map('title2')", "the filter title2"},
           {"a | selectattr('b', 'sameas')", "the test sameas"}}) {
    BOOST_TEST(outcome("{% if false %}{{ " + use + " }}{% endif %}{{ " + use + " if false }}.") ==
               ".");
    for (const auto& source : {"{% if true %}\n{{ " + use + " }}{% endif %}",
                               "{% macro unused() %}\n{{ " + use + " }}{% endmacro %}"}) {
      BOOST_TEST(outcome(source) == "2: " + cause + " is not supported");
    }
  }
}

BOOST_AUTO_TEST_CASE(searching_a_string_counts_in_characters_as_python_does) {
  BOOST_TEST(outcome("{% set s = 'éabéab' %}{{ [s.rfind('éa'), s.rfind('x'), s.rfind('b', 0, -1), "
                     "s.find('a', 2), s.rfind(''), s.find('', 7), s.count('ab'), [1, 1].count(1), "
                     "s.removeprefix('é').removesuffix('b').removesuffix('x')] }}") ==
             "[3, -1, 2, 4, 6, -1, 2, 2, 'abéa']");
}

BOOST_AUTO_TEST_CASE(a_failure_has_its_line) {
  BOOST_TEST(outcome("{% macro m() %}\n{{ raise_exception('No.') }}{% endmacro %}\n{{ m() }}") ==
             "2: No.");
}

BOOST_AUTO_TEST_CASE(time_memory_and_stack_are_bounded) {
  const auto repeated = [](const std::string& start, const std::string& step,
                           const std::string& end = "") {
    return outcome("{% set n = namespace(x=" + start + ") %}{% for i in range(" +
                   (end.empty() ? "2000" : "99") + ") %}{% set n.x = " + step + " %}{% endfor %}" +
                   end);
  };
  const std::string too_long = "1: it takes too many steps";
  BOOST_TEST(
      outcome("{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}") ==
      too_long);
  BOOST_TEST(outcome("{{ '' * 9999999999999 }}") == too_long);
  BOOST_TEST(repeated("a", "n.x ~ n.x") == too_long);
  BOOST_TEST(repeated("[1]", "n.x + n.x") == too_long);
  for (const auto* use :
       {"{{ n.x }}", "{{ n.x == n.x }}", "{{ n.x | tojson }}", "{{ n.x | sort }}"}) {
    BOOST_TEST(repeated("1", "[n.x, n.x]", use) == too_long);
  }
  BOOST_TEST(repeated("1", "[n.x]") == "1: lists and dicts are nested more than 1100 deep");
  BOOST_TEST(repeated("2", "n.x * n.x") == "1: an integer has more than 64 bits");
  BOOST_TEST(outcome("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}") ==
             "1: it is nested more than 1000 deep");
  BOOST_TEST(outcome("{{ range(300) | join('x' * 1024 * 1024) }}", base_steps) ==
             "1: a text is longer than 256 MiB");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace troupe::jinja
