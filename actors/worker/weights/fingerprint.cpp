#include "troupe/actors/worker/weights/fingerprint.hpp"

#include <fstream>
#include <iterator>

#include <fmt/core.h>

#include "troupe/actors/worker/weights/model_files.hpp"
#include "troupe/kernels/random.hpp"

namespace troupe::worker {

std::string fingerprint_of(const std::filesystem::path& folder) {
  std::uint64_t hash = 0;
  const auto add = [&](std::string_view bytes) { hash = kernels::hash_bytes(hash, bytes); };
  std::ifstream config(folder / "config.json");
  add(std::string(std::istream_iterator<char>(config), {}));  // Without its white space.

  if (model_files::exist_in(folder)) {
    constexpr std::size_t sample_bytes = 256;
    const model_files files(folder);
    for (const auto& [name, tensor] : files.tensors()) {
      add(fmt::format("{} {} {}", name, tensor.dtype, tensor.bytes.size()));
      const auto last = tensor.bytes.size() - std::min(tensor.bytes.size(), sample_bytes);
      for (const auto offset : {std::size_t{0}, last / 2, last}) {
        add(tensor.bytes.substr(offset, sample_bytes));
      }
    }
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace troupe::worker
