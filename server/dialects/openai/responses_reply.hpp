#pragma once

#include <memory>
#include <string>

#include "troupe/server/dialects/openai/responses.hpp"

namespace troupe::server {

struct response_description {
  std::string id;
  std::string stream_id;  ///< Repeated on each event, unless it is empty.
  std::string settings;   ///< The request's fields that a response repeats, as JSON members.
  bool generates = true;
};

/// The reply fills `result` as it ends.
std::unique_ptr<reply> make_response_reply(response_description description,
                                           std::shared_ptr<response_result> result);

}  // namespace troupe::server
