// What OpenAI's chat and text completions have in common.
#pragma once

#include <string>

#include "troupe/config/support/json.hpp"
#include "troupe/server/dialects/call.hpp"

namespace troupe::server {

/// Reads the sampling fields under OpenAI's names, but for the limit on tokens.
generate_request read_openai_sampling(const json::value& request, const sampling_params& defaults,
                                      const parse_context& context, generation_call& call);

/// The envelope around a reply's choices: id, model, finish reasons and usage.
class openai_reply : public reply {
public:
  struct names {
    std::string_view id_prefix;
    std::string_view whole_object;
    std::string_view chunk_object;
  };

  /// Also fills in `call`'s ids and salts, and whether it streams.
  openai_reply(const names& dialect, const json::value& request, const parse_context& context,
               generation_call& call);

protected:
  /// Writes a finished choice's own fields into the open object.
  virtual void write_choice(json::writer& out, std::size_t choice,
                            const generation_delta& output) = 0;

  /// Opens a chunk, and in it the object of one choice.
  json::writer begin_chunk(std::size_t choice) const;
  event end_chunk(json::writer& out, const std::optional<generation_end>& end) const;

  /// Writes the token ids, if the request asks for them.
  void write_token_ids(json::writer& out, std::size_t choice, const generation_delta& delta) const;
  bool returns_token_ids() const { return return_token_ids_; }

private:
  void write_stream_end(event_list& out) final;
  std::string write_whole(const choice_deltas& finished) final;

  json::writer begin_envelope(std::string_view object) const;
  void write_usage(json::writer& out) const;
  void write_cache_details(json::writer& out) const;

  names names_;
  std::string identity_;  ///< The id, time and model, as JSON members.
  bool include_usage_ = false;
  bool continuous_usage_ = false;
  bool cache_details_ = false;
  bool return_token_ids_ = false;
};

}  // namespace troupe::server
