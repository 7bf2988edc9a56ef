#include "troupe/actors/worker/decoder/draft_head.hpp"

namespace troupe::worker {

using namespace kernels;

namespace {

constexpr weight_layout rough_layout{
    .format = weight_format::int4, .scale_columns = 64, .has_zeros = true};

std::int64_t rough_bytes(matrix<const bf16> head) {
  return weight_matrix::bytes(rough_layout, head.rows, head.columns);
}

model_setup quiet_with_rows(model_setup setup, std::int32_t rows) {
  setup.weights.show_progress = false;
  setup.limits.tokens = rows;
  return setup;
}

}  // namespace

draft_head::draft_head(const draft_head_spec& spec, const decoder& model, const model_setup& setup)
    : device_(setup.device),
      model_(model),
      hidden_(spec.layer.hidden),
      slice_rows_(std::min(setup.limits.tokens, most_rows)),
      layer_(shard_of(spec.layer, setup.shard), quiet_with_rows(setup, slice_rows_),
             model.geometry()),
      norms_{.embedding_norm = layer_.weights().floats(spec.embedding_norm),
             .output_norm = layer_.weights().floats(spec.output_norm),
             .epsilon = spec.layer.norm_epsilon},
      join_(layer_.weights().pieces(spec.join)),
      joined_(device_, slice_rows_, 2 * hidden_),
      input_(device_, slice_rows_, hidden_),
      distinct_experts_(device_, 1, 1),
      rough_head_memory_(device_.allocate(rough_bytes(model.head()))),
      rough_head_(rough_layout, model.head().rows, hidden_, rough_head_memory_.get()),
      geometry_(model.geometry()) {
  device_.quantize({rough_head_, 0, model.head()});
  device_.synchronize();
  device_.reserve_linear(rough_head_);
  device_.reserve_linear(join_.front());
  geometry_ += geometry_of(shard_of(spec.layer, setup.shard));
  geometry_.state_bytes += hidden_ * std::int64_t{sizeof(bf16)};
}

std::int64_t draft_head::weight_bytes() const {
  return layer_.weights().bytes() + rough_bytes(model_.head());
}

matrix<const bf16> draft_head::guess(const forward_step& round, const earlier_output* earlier) {
  run(round, layer_.normed(slice_rows_), earlier);
  return layer_.normed(round.tables.rows);
}

void draft_head::follow(const forward_step& step, const earlier_output* earlier) {
  for (std::int32_t first = 0; first < step.tables.rows; first += slice_rows_) {
    step_tables slice = step.tables;
    slice.rows = std::min(slice_rows_, slice.rows - first);
    slice.sources += first;
    slice.positions += first;
    slice.slots += first;
    slice.result_rows = 0;  // The layer then only stores its rows, and reads no other table.
    run({slice, step.pool, step.seats}, model_.hidden(step.tables.rows), earlier + first);
  }
}

void draft_head::keep_outputs(const forward_step& step, mirrored<last_output> rows) {
  device_.keep_outputs(
      {last_outputs(step.pool), model_.hidden(step.tables.rows), rows, step.seats});
}

state_rings draft_head::last_outputs(const pool_memory& pool) const {
  return pool.rings(model_.geometry(), 1, hidden_);
}

void draft_head::run(forward_step step, matrix<const bf16> outputs, const earlier_output* earlier) {
  const auto rows = step.tables.rows;
  auto op = norms_;
  op.out = joined_.view(rows, 2 * hidden_);
  op.embeddings = layer_.residual(rows);
  op.outputs = outputs;
  op.last_outputs = last_outputs(step.pool);
  op.earlier = earlier;
  model_.embed(op.embeddings, step.tables.sources, step.seats);
  device_.join_inputs(op);
  device_.stacked_linear({input_.view(rows, hidden_), op.out, join_});
  step.distinct_experts = distinct_experts_.data();
  layer_.forward(step, input_.view(rows, hidden_));
}

}  // namespace troupe::worker
