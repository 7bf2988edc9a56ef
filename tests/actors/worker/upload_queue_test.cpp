#include "troupe/actors/worker/weights/upload_queue.hpp"

#include <numeric>

#include <boost/test/unit_test.hpp>

namespace troupe::worker {
namespace {

BOOST_AUTO_TEST_SUITE(weights)

BOOST_AUTO_TEST_CASE(each_operation_sees_the_upload_before_it_across_batches) {
  const auto device = kernels::make_cpu_backend({}, 1);
  constexpr std::int64_t row_values = 25;
  constexpr std::int64_t row_bytes = row_values * sizeof(std::int32_t);
  upload_queue queue(*device, 10 * row_bytes + 1);
  std::vector<std::int32_t> on_device(40 * row_values);
  std::vector<std::int32_t> wanted;
  std::vector<std::int32_t> seen;
  for (const std::int64_t rows : {1, 3, 40, 0, 10, 11, 2}) {
    const auto start = static_cast<std::int32_t>(wanted.size());
    wanted.resize(start + rows * row_values);
    queue.upload(on_device.data(), rows, row_bytes,
                 [=](std::byte* into, std::int64_t first, std::int64_t count) {
                   auto* values = reinterpret_cast<std::int32_t*>(into);
                   std::iota(values, values + count * row_values, start + first * row_values);
                 });
    queue.then([&, rows] {
      seen.insert(seen.end(), on_device.begin(), on_device.begin() + rows * row_values);
    });
  }
  queue.finish();
  std::iota(wanted.begin(), wanted.end(), 0);
  BOOST_TEST(seen == wanted);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
