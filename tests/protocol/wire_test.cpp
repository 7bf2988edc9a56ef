#include "troupe/protocol/wire.hpp"

#include <cmath>
#include <limits>

#include <boost/test/unit_test.hpp>

#include "troupe/protocol/inner/message_list.hpp"
#include "troupe/protocol/message_list.hpp"
#include "troupe/tests/support/physical_ids.hpp"

namespace troupe {
namespace {

using testing::page_at;
using testing::state_at;

batch sample_batch() {
  return {.identity = {translator_id{7}, 2},
          .serial = 3,
          .transfers = {page_copy{page_at(1), page_at(2)}, state_clear{state_at(5)}},
          .seats = {{.seat = seat_id{1}, .sampling = {.logit_biases = {{4, -1.5F}}, .seed = 9}}},
          .sequences = {{.tokens = {1, 2, 3},
                         .pages = {page_at(8)},
                         .state = state_at(4),
                         .checkpoints = {{2, state_at(6)}},
                         .sample = true}}};
}

BOOST_AUTO_TEST_CASE(a_batch_arrives_whole) {
  batch received;
  BOOST_TEST_REQUIRE(wire::decode(wire::encode(sample_batch()), received));
  BOOST_TEST(wire::encode(received) == wire::encode(sample_batch()));
  BOOST_TEST(received.identity.epoch == 2U);
  BOOST_TEST(std::get<state_clear>(received.transfers.at(1)).state.index() == 5);
  BOOST_TEST(received.seats.at(0).sampling.seed.value() == 9U);
  BOOST_TEST(received.sequences.at(0).checkpoints.at(0).state.index() == 6);
  BOOST_TEST(received.sequences.at(0).sample);
}

BOOST_AUTO_TEST_CASE(a_shared_list_arrives_as_a_copy) {
  generate_request sent;
  generate_request received;
  sent.stop.shared_strings = std::make_shared<std::vector<std::string>>(2, "end");
  BOOST_TEST_REQUIRE(wire::decode(wire::encode(sent), received));
  BOOST_TEST(*received.stop.shared_strings == *sent.stop.shared_strings);
  BOOST_TEST_REQUIRE(wire::decode(wire::encode(generate_request{}), received));
  BOOST_TEST(!received.stop.shared_strings);
}

BOOST_AUTO_TEST_CASE(floats_keep_their_bits) {
  using limits = std::numeric_limits<float>;
  for (const float value :
       {limits::infinity(), -limits::infinity(), limits::quiet_NaN(), -0.0F, 1e-40F}) {
    step_result received;
    BOOST_TEST_REQUIRE(
        wire::decode(wire::encode(step_result{.experts_per_layer = value}), received));
    BOOST_TEST(std::bit_cast<std::uint32_t>(received.experts_per_layer) ==
               std::bit_cast<std::uint32_t>(value));
  }
}

BOOST_AUTO_TEST_CASE(cut_or_extended_bytes_are_refused) {
  const auto bytes = wire::encode(sample_batch());
  batch received{.serial = 99};
  for (std::size_t length = 0; length < bytes.size(); ++length) {
    BOOST_TEST_REQUIRE(!wire::decode(bytes.substr(0, length), received));
  }
  BOOST_TEST(!wire::decode(bytes + '\0', received));
  BOOST_TEST(received.serial == 99U);
}

BOOST_AUTO_TEST_CASE(a_false_count_is_refused_without_reserving_it) {
  tokenized received;
  BOOST_TEST(!wire::decode(std::string(8, '\xff'), received));
}

}  // namespace
}  // namespace troupe
