#include "troupe/server/dialects/openai/response_tools.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

#include "troupe/server/dialects/fields.hpp"

namespace troupe::server {
namespace {

constexpr std::size_t max_function_bytes = std::size_t{16} << 20U;

/// No grammar is enforced inside a JSON string, so the model is shown it.
std::string custom_parameters(const json::value& format) {
  json::writer out;
  out.begin_object().field("type", "object").key("properties").begin_object();
  out.key("input").begin_object().field("type", "string");
  if (const auto definition = format["definition"]) {
    out.field("description", fmt::format("Text that fits this {} grammar:\n{}",
                                         format["syntax"].string_or(""), definition.string()));
  }
  return out.end_object().end_object().key("required").raw(R"(["input"])").end_object().take();
}

/// `preface` goes before the tool's description.
response_tool read_tool(const json::value& tool, std::string_view name_space,
                        std::string_view preface) {
  const auto type = tool["type"].string_or("function");
  if (type != "function" && type != "custom" && type != search_tool_name) {
    tool["type"].refuse(fmt::format("is {}, which is not supported", json::excerpt(type)));
  }
  response_tool read{.kind = type == "function" ? tool_kind::function
                             : type == "custom" ? tool_kind::custom
                                                : tool_kind::search,
                     .name = std::string(type == search_tool_name ? type : tool["name"].string()),
                     .name_space = std::string(name_space)};
  const auto description = tool["description"].string_or("");
  read.function =
      function_tool(function_name(name_space, read.name),
                    fmt::format("{}{}{}", preface,
                                preface.empty() || description.empty() ? "" : "\n\n", description),
                    read.kind == tool_kind::custom ? custom_parameters(tool["format"])
                                                   : tool["parameters"].dump(),
                    tool["strict"].boolean_or(false));
  return read;
}

}  // namespace

bool is_hosted(std::string_view type) {
  return std::ranges::any_of(
      std::array{"web_search", "file_search", "code_interpreter", "image_generation", "mcp"},
      [&](std::string_view start) { return type.starts_with(start); });
}

response_tools read_response_tools(const json::value& tools, const parse_context& context,
                                   std::size_t& bytes) {
  const auto limit = context.options.requests.max_list_items;
  response_tools read;
  const auto add = [&](response_tool tool) {
    if ((bytes += tool.function.size()) > max_function_bytes) {
      tools.refuse("brings the tools, written out as functions, to more than 16 MiB");
    }
    read.push_back(std::move(tool));
  };
  for (const auto& tool : tools.items(limit)) {
    tool.expect(json::kind::object);
    const auto type = tool["type"].string_or("function");
    if (type == "namespace") {
      const auto name = read_name(tool["name"]);
      auto preface = tool["description"].string_or("");  // Once, before its first tool.
      for (const auto& member : tool["tools"].items(limit)) {
        add(read_tool(member, name, std::exchange(preface, {})));
      }
    } else if (!is_hosted(type) &&
               (type != search_tool_name || tool["execution"].string_or("") == "client")) {
      add(read_tool(tool, "", ""));
    }
    if (std::ssize(read) > limit) {
      tools.refuse(fmt::format("has more than {} tools in all (--max-list-items)", limit));
    }
  }
  return read;
}

std::string function_name(std::string_view name_space, std::string_view name) {
  return fmt::format("{}{}{}", name_space,
                     name_space.empty() || name_space.ends_with("__") ? "" : "__", name);
}

response_tools without_repeats(const response_tools& tools) {
  std::map<std::string, const response_tool*> by_name;
  for (const auto& tool : tools) {
    auto& known = by_name[function_name(tool.name_space, tool.name)];
    known = known != nullptr && known->is_listed && !tool.is_listed ? known : &tool;
  }
  response_tools kept;
  std::ranges::copy_if(tools, std::back_inserter(kept), [&](const response_tool& tool) {
    return by_name.at(function_name(tool.name_space, tool.name)) == &tool;
  });
  return kept;
}

void offer(const response_tools& tools, chat_prompt& chat) {
  json::writer all;
  chat.unlisted_tools.clear();
  for (const auto& tool : without_repeats(tools)) {
    all.raw(tool.function);
    if (!tool.is_listed) {
      chat.unlisted_tools.push_back(function_name(tool.name_space, tool.name));
    }
  }
  chat.tools = tools.empty() ? "" : fmt::format("[{}]", all.text());
}

const response_tool* find_called(const response_tools& tools, std::string_view called) {
  const auto exact = std::find_if(tools.rbegin(), tools.rend(), [&](const response_tool& tool) {
    return called.ends_with(tool.name) && function_name(tool.name_space, tool.name) == called;
  });
  if (exact != tools.rend()) {
    return &*exact;
  }
  const response_tool* found = nullptr;
  for (const auto& tool : tools) {
    if (tool.name == called) {
      if (found != nullptr && found->name_space != tool.name_space) {
        return nullptr;
      }
      found = &tool;
    }
  }
  return found;
}

std::string arguments_of_input(std::string_view input) {
  json::writer out;
  return out.begin_object().field("input", input).end_object().take();
}

std::string input_of_arguments(std::string_view arguments) {
  try {
    const json::document document(arguments, json::usual_max_depth);
    return std::string(document.root()["input"].string());
  } catch (const failure&) {
    return std::string(arguments);
  }
}

std::int64_t bytes_of(const response_tools& tools) {
  std::size_t bytes = 0;
  for (const auto& tool : tools) {
    bytes += sizeof tool + tool.name.size() + tool.name_space.size() + tool.function.size();
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace troupe::server
