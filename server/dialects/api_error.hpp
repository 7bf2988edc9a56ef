// Errors as clients see them.
#pragma once

#include <string>

#include "troupe/protocol/error.hpp"
#include "troupe/server/json/writer.hpp"

namespace troupe::server {

struct api_error {
  int status = 500;
  std::string message;
  std::string param;  ///< The request field at fault, or empty.
  std::string code;   ///< A name that programs match, or empty.
};

/// Of a request that the workers died on. Each retry would restart them three times more.
inline constexpr const char* crashing_request_code = "request_crashes_workers";

/// Bad input is never 5xx, which clients would send again.
api_error to_api_error(const error& cause);

/// Writes OpenAI's error object.
void write_error(json::writer& out, const api_error& cause);

/// OpenAI's nested shape, with SGLang's flat fields beside it.
std::string error_body(const api_error& cause);

}  // namespace troupe::server
