#include "troupe/actors/tokenizer/chat/call_memory.hpp"

#include <algorithm>

#include <fmt/core.h>
#include <openssl/sha.h>

#include "troupe/actors/tokenizer/chat/call_ids.hpp"
#include "troupe/actors/tokenizer/chat/prompt_encoding.hpp"
#include "troupe/actors/tokenizer/chat/tool_declarations.hpp"
#include "troupe/actors/tokenizer/chat/trimmed_stream.hpp"
#include "troupe/config/support/json_syntax.hpp"

namespace troupe::tokenizer {
namespace {

/// An estimate of the nodes around a reply's tokens.
constexpr std::int64_t bookkeeping_bytes = 192;

std::int64_t bytes_of(const std::vector<token_id>& tokens) {
  return bookkeeping_bytes + std::ssize(tokens) * std::int64_t{sizeof(token_id)};
}

using sha256 = std::array<unsigned char, SHA256_DIGEST_LENGTH>;

/// A digest of texts, which keeps them apart.
class text_digest {
public:
  void add(std::string_view part) { text_ += fmt::format("{}:{}", part.size(), part); }
  void add(const sha256& part) { text_.append(part.begin(), part.end()); }

  sha256 take() const {
    sha256 digest{};
    SHA256(reinterpret_cast<const unsigned char*>(text_.data()), text_.size(), digest.data());
    return digest;
  }

private:
  std::string text_;
};

/// Gives equal digests to replies that mean the same.
class meaning_reader {
public:
  meaning_reader(std::span<const tool_signature> tools, std::string_view salt) : salt_(salt) {
    for (const auto& tool : tools) {
      text_digest defaults;
      for (const auto& parameter : tool.parameters) {
        defaults.add(parameter.name);
        defaults.add(parameter.default_value);
      }
      tools_.try_emplace(tool.name, &tool, defaults.take());
    }
  }

  sha256 read(const chat_message& reply, std::span<const std::string> native_ids) {
    text_digest meaning;
    meaning.add(salt_);
    meaning.add(trim_end(trim_start(reply.reasoning)));
    meaning.add(trim_end(trim_start(reply.content)));
    for (std::size_t index = 0; index < native_ids.size(); ++index) {
      const auto& call = reply.tool_calls[index];
      const auto& [tool, defaults] = tools_[call.name];
      meaning.add(native_ids[index]);
      meaning.add(defaults);  // They are what the missing arguments mean.
      meaning.add(read_arguments(call.arguments, tool));
    }
    return meaning.take();
  }

private:
  /// Those that cannot be read mean only themselves.
  std::string read_arguments(const std::string& text, const tool_signature* tool) {
    try {
      const auto arguments =
          json_.read(json::without_lone_surrogates(json::quote_long_integers(text)));
      if (!arguments || !arguments->is(jinja::kind::dict)) {
        return text;
      }
      auto members = arguments->as_dict();
      std::erase_if(members, [&](const jinja::value::member& member) {
        const auto* declared = tool ? find_parameter(*tool, member.first.as_bytes()) : nullptr;
        return declared != nullptr && !declared->default_value.empty() &&
               declared->default_value == canonical_json(member.second);
      });
      return canonical_json(jinja::value::dict(std::move(members)));
    } catch (const jinja::fault&) {
      return text;
    }
  }

  std::string_view salt_;
  std::map<std::string_view, std::pair<const tool_signature*, sha256>> tools_;
  jinja::json_reader json_{client_origin};
};

}  // namespace

void call_memory::remember(const cache_namespace& owner, std::span<const tool_signature> tools,
                           chat_message reply) {
  const auto ids = call_numbering().number_calls(reply.tool_calls);
  const auto meaning = meaning_reader(tools, owner.salt).read(reply, ids);
  const std::lock_guard lock(mutex_);
  account& held = accounts_[owner.tenant];
  if (const auto [entry, is_new] = held.by_meaning.try_emplace(meaning); is_new) {
    held.bytes += bytes_of(reply.generated_tokens);
    bytes_ += bytes_of(reply.generated_tokens);
    reply.generated_tokens.shrink_to_fit();
    entry->second = held.by_last_use.insert(held.by_last_use.end(),
                                            {meaning, std::move(reply.generated_tokens)});
  }
  while (bytes_ > capacity_) {
    forget_one();
  }
}

std::optional<chat_prompt> call_memory::recall(const cache_namespace& owner,
                                               std::span<const tool_signature> tools,
                                               const chat_prompt& chat) {
  meaning_reader meanings(tools, owner.salt);
  std::optional<chat_prompt> recalled;
  call_numbering numbering;
  for (std::size_t index = 0; index < chat.messages.size(); ++index) {
    const chat_message& message = chat.messages[index];
    if (message.role != "assistant" || message.tool_calls.empty()) {
      continue;
    }
    const auto ids = numbering.number_calls(message.tool_calls);
    const bool stays_open = chat.continue_final_message && index + 1 == chat.messages.size();
    if (!message.generated_tokens.empty() || stays_open) {
      continue;
    }
    if (auto tokens = find(owner.tenant, meanings.read(message, ids)); !tokens.empty()) {
      (recalled ? *recalled : recalled.emplace(chat)).messages[index].generated_tokens =
          std::move(tokens);
    }
  }
  return recalled;
}

std::vector<token_id> call_memory::find(const std::string& tenant, const digest& meaning) {
  const std::lock_guard lock(mutex_);
  const auto held = accounts_.find(tenant);
  if (held == accounts_.end() || !held->second.by_meaning.contains(meaning)) {
    return {};
  }
  auto& order = held->second.by_last_use;
  order.splice(order.end(), order, held->second.by_meaning.at(meaning));
  return order.back().tokens;
}

void call_memory::forget_one() {
  const auto largest =
      std::ranges::max_element(accounts_, {}, [](const auto& each) { return each.second.bytes; });
  account& held = largest->second;
  const reply_tokens& oldest = held.by_last_use.front();
  held.bytes -= bytes_of(oldest.tokens);
  bytes_ -= bytes_of(oldest.tokens);
  held.by_meaning.erase(oldest.meaning);
  held.by_last_use.pop_front();
  if (held.by_last_use.empty()) {
    accounts_.erase(largest);
  }
}

}  // namespace troupe::tokenizer
