#include "troupe/server/dialects/grammar_fields.hpp"

#include <optional>

#include <fmt/core.h>

#include "troupe/server/json/writer.hpp"

namespace troupe::server {
namespace {

constexpr std::int32_t max_structures = 1 << 16;

output_grammar any_object() {
  return {.text = R"({"type":"object"})"};
}

/// JSON that is given as it is, or inside a string.
std::string json_text(const json::value& field) {
  if (!field) {
    field.refuse("is required");
  }
  return field.is(json::kind::string) ? std::string(field.string()) : field.dump();
}

/// The earlier form of a structural tag lists `structures` and their `triggers`.
std::string from_structures(const json::value& tag) {
  json::writer out;
  out.begin_object().field("type", "structural_tag").key("format").begin_object();
  out.field("type", "triggered_tags").key("triggers").raw(tag["triggers"].dump());
  out.key("tags").begin_array();
  for (const auto& structure : tag["structures"].items(max_structures)) {
    out.begin_object().field("begin", structure["begin"].string());
    out.key("content").begin_object().field("type", "json_schema");
    out.key("json_schema").raw(structure["schema"] ? structure["schema"].dump() : "true");
    out.end_object().field("end", structure["end"].string()).end_object();
  }
  return out.end_array().end_object().end_object().take();
}

output_grammar read_structural_tag(const json::value& field) {
  const auto text = json_text(field);
  try {
    const json::document document(text, json::usual_max_depth);
    return {grammar_kind::structural_tag,
            document.root()["structures"] ? from_structures(document.root()) : text};
  } catch (const failure& refused) {
    field.refuse(fmt::format("is no structural tag: {}", refused.what()));
  }
}

/// OpenAI's and Anthropic's formats. In chats the schema is one level further down.
std::optional<output_grammar> read_format(const json::value& format, bool is_strict_by_default) {
  const auto type = format["type"].string_or("text");
  if (type == "text") {
    return std::nullopt;
  }
  if (type == "structural_tag") {
    return read_structural_tag(format);
  }
  if (type != "json_schema" && type != "json_object") {
    format["type"].refuse("must be text, json_object, json_schema or structural_tag");
  }
  const auto described = format["json_schema"] ? format["json_schema"] : format;
  if (type == "json_object" && !described["schema"]) {
    return any_object();
  }
  return output_grammar{grammar_kind::json_schema, json_text(described["schema"]),
                        described["strict"].boolean_or(is_strict_by_default)};
}

/// An empty text or list asks for nothing, but the schema `{}` asks for any JSON.
std::optional<output_grammar> read_plain(const json::value& field, grammar_kind kind) {
  if (field.is_empty() && !(field.is(json::kind::object) && kind == grammar_kind::json_schema)) {
    return std::nullopt;
  }
  switch (kind) {
    case grammar_kind::json_schema:
      return output_grammar{kind, json_text(field)};
    case grammar_kind::choice:
      field.expect(json::kind::array);
      return output_grammar{kind, field.dump()};
    case grammar_kind::structural_tag:
      return read_structural_tag(field);
    default:
      return output_grammar{kind, std::string(field.string())};
  }
}

}  // namespace

named_grammar read_grammar(const json::value& fields) {
  named_grammar found;
  const auto add = [&](const json::value& field, std::optional<output_grammar> grammar) {
    if (grammar && found.grammar) {
      field.refuse(fmt::format("cannot be given together with {}", found.field));
    }
    if (grammar) {
      found = {std::make_shared<const output_grammar>(std::move(*grammar)), field.path()};
    }
  };
  const auto member = [&](const char* owner, const char* key) {
    return fields[owner].is(json::kind::object) ? fields[owner][key] : json::value();
  };
  for (const auto& [format, is_strict] : {std::pair{fields["response_format"], false},
                                          {member("text", "format"), false},
                                          {member("output_config", "format"), true},
                                          {fields["output_format"], true}}) {
    add(format, read_format(format, is_strict));
  }
  const auto outputs = fields["structured_outputs"];
  using enum grammar_kind;
  for (const auto& [field, kind] : {std::pair{fields["json_schema"], json_schema},
                                    {fields["regex"], regex},
                                    {fields["ebnf"], ebnf},
                                    {fields["structural_tag"], structural_tag},
                                    {outputs["json"], json_schema},
                                    {outputs["regex"], regex},
                                    {outputs["choice"], choice},
                                    {outputs["grammar"], ebnf},
                                    {outputs["structural_tag"], structural_tag},
                                    {fields["guided_json"], json_schema},
                                    {fields["guided_regex"], regex},
                                    {fields["guided_choice"], choice},
                                    {fields["guided_grammar"], ebnf}}) {
    add(field, read_plain(field, kind));
  }
  if (outputs["json_object"].boolean_or(false)) {
    add(outputs["json_object"], any_object());
  }
  if (!found.grammar && !outputs.is_empty()) {
    outputs.refuse("needs one of json, json_object, regex, choice, grammar and structural_tag");
  }
  return found;
}

}  // namespace troupe::server
