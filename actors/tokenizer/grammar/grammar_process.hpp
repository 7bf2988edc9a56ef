// Runs each grammar in a process of its own.
//
// xgrammar cannot be interrupted, and a few bytes of grammar can cost it hours, gigabytes or its
// stack. In a process, that ends only the requests which have this grammar.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "troupe/actors/tokenizer/grammar/fork_server.hpp"
#include "troupe/actors/tokenizer/request/model_tokenizer.hpp"
#include "troupe/protocol/inner/grammar.hpp"

namespace troupe::tokenizer {

struct grammar_limits {
  /// Of the processor, to compile a grammar or to fill the masks of one step.
  std::chrono::milliseconds time{10'000};
  std::int64_t memory_bytes = std::int64_t{4} << 30U;  ///< With the state of its sequences.
};

/// `model` has a vocabulary. The server works on it only once a grammar is asked for.
std::shared_ptr<fork_server> make_grammar_server(std::shared_ptr<const model_tokenizer> model,
                                                 grammar_limits limits = {});

class grammar_process {
public:
  explicit grammar_process(std::shared_ptr<fork_server> server);

  /// Blocks until the work is done. The first has `compile`, and starts the process.
  grammar_result run(const grammar_work& work);

  // Any thread may call these two.
  /// Ends the process, and a `run` that waits for it.
  void stop();
  bool has_ended() const { return link_.is_hung_up(); }

private:
  std::shared_ptr<fork_server> server_;
  local_socket link_;
  local_socket far_end_;        ///< Until the process has it.
  std::optional<error> fault_;  ///< Why the process could not start.
  const char* field_ = "";
};

}  // namespace troupe::tokenizer
