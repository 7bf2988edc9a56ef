#include "troupe/actors/worker/decoder/decoder.hpp"

namespace troupe::worker {
namespace {

using namespace kernels;

/// Only a sequence's last token uses the head, so it adds bytes but hardly any arithmetic.
step_cost cost_of(const model_spec& spec, const layer_stack& body) {
  const auto elements = [](const auto& stack) {
    return std::int64_t{stack.rows()} * stack.columns();
  };
  const auto table = elements(spec.tensors[spec.embedding]);
  const bool tied = spec.head == spec.embedding;
  step_cost cost = body.extra_cost();
  cost.weight_bytes += body.weights().bytes() - (tied ? 0 : table * std::int64_t{sizeof(bf16)});
  cost.token_flops -= 2 * table * (tied ? 1 : 2);
  for (const auto& stack : spec.tensors.stacks) {
    cost.token_flops += 2 * elements(stack);
  }
  return cost;
}

}  // namespace

decoder::decoder(const model_spec& spec, const model_setup& setup)
    : device_(setup.device),
      ranks_(setup.ranks),
      body_(spec, setup),
      embedding_(body_.weights().bf16(spec.embedding)),
      embedding_scale_(spec.embedding_scale),
      first_token_(vocabulary_share(spec.vocabulary, setup.shard).first),
      head_(body_.weights().bf16(spec.head)),
      geometry_(geometry_of(spec)),
      cost_(cost_of(spec, body_)) {}

void decoder::forward(const forward_step& step) {
  embed(body_.residual(step.tables.rows), step.tables.sources, step.seats);
  body_.forward(step);
}

void decoder::embed(matrix<float> out, const token_source* sources, const seat_state* seats) const {
  device_.embed({out, embedding_, sources, seats, first_token_, embedding_scale_});
  ranks_.all_reduce(out);
}

}  // namespace troupe::worker
