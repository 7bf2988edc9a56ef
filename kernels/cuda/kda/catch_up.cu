// Writes the updates that states lack.
#include <algorithm>

#include "troupe/kernels/cuda/cuda_backend.hpp"
#include "troupe/kernels/cuda/kda/journal.cuh"
#include "troupe/kernels/cuda/launch.cuh"

namespace troupe::kernels::cuda {
namespace kda {
namespace {

constexpr std::size_t states_per_launch = 32;

/// It travels with the launch, since a batch without a step uploads no tables.
struct lagging_states {
  struct {
    float* matrices;
    const kda_update* updates;
    int noted;
  } each[states_per_launch];
};

/// Blocks are [heads, states].
__global__ void __launch_bounds__(warps* warp_size)
    catch_up(const __grid_constant__ lagging_states states) {
  const auto& own = states.each[blockIdx.y];
  await_inputs();
  allow_next_kernel();
  noted_updates noted;
  noted.load(own.updates + blockIdx.x * journal_updates, own.noted);
  state_rows state;
  state.load(own.matrices, blockIdx.x);
  noted.replay(state);
  state.store();
}

}  // namespace
}  // namespace kda

void cuda_backend::kda_catch_up(const kda_catch_up_op& op) {
  for (auto rest = op.states; !rest.empty();) {
    const auto count = std::min(rest.size(), kda::states_per_launch);
    kda::lagging_states states{};
    for (std::size_t at = 0; at < count; ++at) {
      states.each[at] = {op.slots.matrices(rest[at].state), op.journals.of(rest[at].journal, 0),
                         rest[at].noted};
    }
    launch(context_, kda::catch_up, {dim3(op.journals.heads, count), kda::warps * warp_size},
           states);
    rest = rest.subspan(count);
  }
}

}  // namespace troupe::kernels::cuda
