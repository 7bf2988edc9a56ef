#pragma once

#include <filesystem>
#include <string>

namespace troupe::worker {

/// Tells the models of two hosts apart, without reading them whole: a hash of config.json and,
/// where the folder has weights, of each tensor's name, type, size and three samples of its bytes.
/// It catches another model or fine-tune; it does not catch a flipped bit.
std::string fingerprint_of(const std::filesystem::path& folder);

}  // namespace troupe::worker
