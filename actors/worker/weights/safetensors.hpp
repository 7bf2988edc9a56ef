// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::worker {

struct stored_tensor {
  std::string dtype;  ///< Such as "BF16".
  std::vector<std::int64_t> shape;
  std::string_view bytes;  ///< Within the file. As many as the type and the shape say.

  /// A file promises no alignment, so the element is copied.
  template <class T>
  T at(std::int64_t index) const {
    T element;
    std::memcpy(&element, bytes.data() + index * sizeof(T), sizeof(T));
    return element;
  }
};

using tensor_index = std::map<std::string, stored_tensor, std::less<>>;

/// Lists the tensors in a file's contents. Throws `failure`, naming `file_name`, if they are
/// damaged.
tensor_index parse_safetensors(std::string_view contents, std::string_view file_name);

}  // namespace troupe::worker
