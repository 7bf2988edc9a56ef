// Ranks on the CPU are threads. NCCL puts two ranks on one GPU only if they are processes that
// claim different hosts, so a GPU case starts this program again as its second rank.
#include "troupe/kernels/collective.hpp"

#include <barrier>
#include <cstdlib>
#include <future>
#include <numeric>

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "troupe/tests/kernels/harness/device_cases.hpp"
#include "troupe/tests/kernels/harness/padded_matrix.hpp"

namespace troupe::testing {
namespace {

using namespace kernels;

constexpr step_limits limits{.tokens = 8, .sequences = 8};
constexpr std::int32_t rows = 3;
constexpr std::int32_t run = 16;

/// The last rank's run is cut short.
constexpr std::int32_t whole_columns(std::int32_t ranks) {
  return ranks * run - 5;
}

/// Gathers a matrix whose elements count up from 0. Returns the first rank's result.
std::vector<float> gather_counting(backend& device, collective& ranks, model_shard shard) {
  const auto columns = whole_columns(shard.ranks);
  std::vector<float> values(std::size_t{rows} * run * shard.ranks, -1);
  for (std::int32_t row = 0; row < rows; ++row) {
    const auto own = values.begin() + std::int64_t{shard.rank * rows + row} * run;
    std::iota(own, own + run, static_cast<float>(row * columns + shard.rank * run));
  }
  const device_array<float> parts(device, values);
  const padded_matrix<float> whole(device, rows, columns);
  ranks.gather_columns(whole.view(), parts.as_matrix(run));
  return whole.download();
}

std::vector<float> counting(std::int32_t ranks) {
  std::vector<float> values(std::size_t{rows} * whole_columns(ranks));
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

/// One of two ranks on the first GPU. A rank that hangs is ended by an alarm.
class gpu_rank {
public:
  gpu_rank() {
    alarm(120);
    if (const char* inherited = std::getenv("TROUPE_TEST_PEER")) {
      shard.rank = 1;
      peer_ = std::stoi(inherited);
    } else {
      start_second_rank();
    }
    setenv("NCCL_HOSTID", shard.rank == 0 ? "first" : "second", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    ranks =
        make_collective(*device, shard, [this](const std::string& own) { return exchange(own); });
  }
  gpu_rank(const gpu_rank&) = delete;
  gpu_rank& operator=(const gpu_rank&) = delete;

  ~gpu_rank() {
    ranks.reset();
    close(peer_);
    int status = 0;
    BOOST_TEST((shard.rank == 1 || (waitpid(child_, &status, 0) == child_ && status == 0)));
    alarm(0);
  }

  std::vector<std::string> exchange(const std::string& own) const {
    std::string other(1024, 0);
    TROUPE_ENSURE(send(peer_, own.data(), own.size(), MSG_NOSIGNAL) == std::ssize(own));
    const auto size = recv(peer_, other.data(), other.size(), 0);
    TROUPE_ENSURE(size > 0);
    other.resize(size);
    return shard.rank == 0 ? std::vector{own, other} : std::vector{other, own};
  }

  model_shard shard{.rank = 0, .ranks = 2};
  std::unique_ptr<backend> device = make_cuda(limits);
  std::unique_ptr<collective> ranks;

private:
  void start_second_rank() {
    int ends[2];
    TROUPE_ENSURE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    const auto filter =
        "--run_test=" + boost::unit_test::framework::current_test_case().p_name.get();
    setenv("TROUPE_TEST_PEER", std::to_string(ends[1]).c_str(), 1);
    child_ = fork();
    if (child_ == 0) {
      close(ends[0]);
      execl("/proc/self/exe", "second_rank", filter.c_str(), nullptr);
      _exit(1);
    }
    unsetenv("TROUPE_TEST_PEER");
    close(ends[1]);
    peer_ = ends[0];
  }

  int peer_ = -1;
  pid_t child_ = 0;
};

}  // namespace

BOOST_AUTO_TEST_CASE(a_gather_sends_each_run_once) {
  constexpr std::int32_t count = 3;
  std::vector<std::string> posted(count);
  std::barrier meeting(count);
  std::vector<std::future<std::vector<float>>> results(count);
  for (std::int32_t rank = 0; rank < count; ++rank) {
    results[rank] = std::async(std::launch::async, [&, rank] {
      const auto device = make_cpu(limits);
      const auto ranks = make_collective(*device, {rank, count}, [&](std::string own) {
        posted[rank] = std::move(own);
        meeting.arrive_and_wait();
        auto all = posted;
        meeting.arrive_and_wait();
        return all;
      });
      return gather_counting(*device, *ranks, {rank, count});
    });
  }
  BOOST_TEST(results[0].get() == counting(count), boost::test_tools::per_element());
  results.clear();
  BOOST_TEST((posted[0] + posted[1] + posted[2]).size() == sizeof(float) * 2 * rows * run);
}

BOOST_AUTO_TEST_CASE(gpus_gather_and_take_no_memory_after_their_start,
                     *boost::unit_test::precondition(has_gpu)) {
  const gpu_rank self;
  const device_array<bf16> values(*self.device, std::int64_t{1} << 24);
  const auto settled_free_bytes = [&] {
    self.device->synchronize();
    self.exchange("ready");
    const auto bytes = self.device->measure_memory().free_bytes;
    self.exchange("measured");
    return bytes;
  };
  const auto before = settled_free_bytes();
  for (const std::int32_t tokens : {1, 30, 4096}) {
    self.ranks->all_reduce(values.as_matrix(4096).row_range(0, tokens));
  }
  const auto whole = gather_counting(*self.device, *self.ranks, self.shard);
  BOOST_TEST((self.shard.rank == 1 || whole == counting(2)));
  BOOST_TEST(before - settled_free_bytes() <= 0);
}

BOOST_AUTO_TEST_CASE(a_gpu_rank_ends_while_its_graph_waits_for_another,
                     *boost::unit_test::precondition(has_gpu)) {
  gpu_rank self;
  const device_array<std::int32_t> value(*self.device, std::vector{1});
  const auto step = [&] {
    self.device->run_recorded(1, [&] { self.ranks->all_reduce(value.as_matrix(1)); });
  };
  for (int time = 0; time < 3; ++time) {
    step();
  }
  BOOST_TEST(value.download()[0] == 8);
  if (self.shard.rank == 0) {
    step();  // The other rank never joins this one.
    self.ranks.reset();
    self.device->synchronize();
  }
  self.exchange("ended");
}

}  // namespace troupe::testing
