// The forward pass of Llama and of Qwen3.5, for every device.
#include "troupe/actors/worker/models/dense_decoder.hpp"

#include <algorithm>

#include "troupe/actors/worker/device_buffer.hpp"

namespace troupe::worker::dense {
namespace {

using namespace kernels;

class decoder final : public model {
public:
  decoder(const dense_config& config, std::int32_t vocabulary, const model_setup& setup,
          const std::function<weight_table(weights&)>& declare)
      : config_(share_of(config, setup.shard.ranks)),
        attention_{config_.heads, config_.key_heads, config_.head_size},
        device_(setup.device),
        ranks_(setup.ranks),
        first_token_(vocabulary_share(vocabulary, setup.shard).first),
        memory_(load(declare(weights_), setup.weights)),
        frequencies_(device_, 1, rotary_pairs()),
        residual_(device_, setup.limits.tokens, config_.hidden_size),
        normed_(device_, setup.limits.tokens, config_.hidden_size),
        update_(device_, setup.limits.tokens, config_.hidden_size),
        projected_(device_, setup.limits.tokens, widest_projection()),
        mixed_(device_, setup.limits.tokens, widest_mixture()) {
    device_.upload(frequencies_.data(), config_.rotary_frequencies.data(),
                   rotary_pairs() * std::int64_t{sizeof(float)});
    device_.reserve_gqa(attention_);
    if (config_.delta_heads > 0) {
      device_.reserve_kda(config_.delta_heads);
    }
  }

  void forward(const forward_step& step) override {
    const auto residual = residual_.view(step.tables.rows, config_.hidden_size);
    const auto x = normed_.view(step.tables.rows, config_.hidden_size);
    matrix<const bf16> update;
    const auto add_and_norm = [&](const float* weight) {
      device_.add_norm({x, residual, update, weight, config_.norm_epsilon});
    };
    const auto run_block = [&](const auto& block) {
      const auto out = this->run(block, x, step);
      ranks_.all_reduce(out);
      return out;
    };

    device_.embed(
        {residual, weights_.embedding, step.tables.sources, step.seat_tokens, first_token_});
    ranks_.all_reduce(residual);
    for (const auto& layer : weights_.layers) {
      add_and_norm(layer.mixer_norm);
      update = std::visit(run_block, layer.mixer);
      add_and_norm(layer.mlp_norm);
      update = run_block(layer.mlp);
    }
    add_and_norm(weights_.final_norm);
  }

  matrix<const bf16> hidden(std::int32_t rows) const override {
    return normed_.view(rows, config_.hidden_size);
  }

  matrix<const bf16> head() const override {
    return config_.tied_embeddings ? weights_.embedding : weights_.head;
  }

  std::int32_t expert_layers() const override { return 0; }
  std::int64_t weight_bytes() const override { return weight_bytes_; }

private:
  matrix<bf16> run(const attention_block& block, matrix<const bf16> x, const forward_step& step) {
    const auto& tables = step.tables;
    const auto width = attention_.query_width();
    const auto qkv_width = width + attention_.cached_width();
    const auto projected = project(projected_, x, block.in);
    const auto cache = step.pool.rows(block.index, attention_.cached_width());
    device_.gqa_store({.shape = attention_,
                       .cache = cache,
                       .qkv = projected.column_range(0, qkv_width),
                       .encoding = {.query_norm = block.query_norm,
                                    .key_norm = block.key_norm,
                                    .norm_epsilon = config_.norm_epsilon,
                                    .frequencies = frequencies_.data(),
                                    .pairs = rotary_pairs()},
                       .positions = tables.positions,
                       .slots = tables.slots});
    const auto out = mixed_.view(x.rows, width);
    const auto attend = [&](std::int32_t first, std::int32_t count,
                            mirrored<paged_sequence> sequences) {
      const auto rows = projected.row_range(first, count);
      device_.gqa_attend({.shape = attention_,
                          .out = out.row_range(first, count),
                          .queries = rows.column_range(0, width),
                          .gates = rows.column_range(qkv_width, rows.columns - qkv_width),
                          .cache = cache,
                          .sequences = sequences,
                          .pages = tables.pages});
    };
    attend(0, tables.decode_rows, tables.decode_attention);
    attend(tables.decode_rows, x.rows - tables.decode_rows, tables.prefill_attention);
    return project(update_, out, block.out);
  }

  matrix<bf16> run(const delta_block& block, matrix<const bf16> x, const forward_step& step) {
    const auto heads = block.core.heads;
    const auto width = block.core.width();
    const auto qkv_width = block.core.qkv_columns();
    const auto projected = project(projected_, x, block.in);
    const kda_inputs inputs{.qkv = projected.column_range(0, qkv_width),
                            .decay_low = projected.column_range(qkv_width + width, heads),
                            .gate_low = projected.column_range(qkv_width, width),
                            .beta_logit = projected.column_range(qkv_width + width + heads, heads)};
    const auto slots =
        step.pool.states(block.index, width * kda_head_size, kda_history_rows * 3 * width);
    const auto out = mixed_.view(x.rows, width);
    const auto decodes = step.tables.decode_rows;
    device_.kda_decode({.out = out.row_range(0, decodes),
                        .in = inputs.row_range(0, decodes),
                        .weights = block.core,
                        .slots = slots,
                        .states = step.tables.decode_states});
    device_.kda_prefill({.out = out.row_range(decodes, x.rows - decodes),
                         .in = inputs.row_range(decodes, x.rows - decodes),
                         .weights = block.core,
                         .slots = slots,
                         .sequences = step.tables.kda_sequences,
                         .chunks = step.tables.kda_chunks});
    return project(update_, out, block.out);
  }

  matrix<bf16> run(const mlp_block& block, matrix<const bf16> x, const forward_step& /*step*/) {
    const auto activated = mixed_.view(x.rows, config_.mlp_size);
    device_.swiglu({activated, project(projected_, x, block.gate_up)});
    return project(update_, activated, block.down);
  }

  matrix<bf16> project(const device_buffer<bf16>& into, matrix<const bf16> x,
                       weight_matrix weight) {
    const auto out = into.view(x.rows, weight.rows);
    device_.linear({out, x, weight});
    return out;
  }

  memory load(const weight_table& table, const weight_source& source) {
    weight_bytes_ = table.device_bytes();
    return load_weights(table, device_, source);
  }

  std::int32_t rotary_pairs() const {
    return static_cast<std::int32_t>(config_.rotary_frequencies.size());
  }

  std::int32_t widest_projection() const {
    std::int32_t widest = 2 * config_.mlp_size;
    for (const auto& layer : weights_.layers) {
      widest = std::max(widest, std::visit([](auto& block) { return block.in.rows; }, layer.mixer));
    }
    return widest;
  }

  std::int32_t widest_mixture() const {
    return std::max(
        {attention_.query_width(), config_.delta_heads * kda_head_size, config_.mlp_size});
  }

  dense_config config_;  ///< Of this rank's share.
  gqa_shape attention_;
  backend& device_;
  collective& ranks_;
  token_id first_token_;  ///< Of this rank's rows of the embedding.
  weights weights_;
  std::int64_t weight_bytes_ = 0;
  memory memory_;
  device_buffer<float> frequencies_;
  device_buffer<float> residual_;
  device_buffer<bf16> normed_;
  device_buffer<bf16> update_;     ///< A block's output, until the next norm adds it.
  device_buffer<bf16> projected_;  ///< A block's stacked input projections.
  device_buffer<bf16> mixed_;      ///< The input of a block's output projection.
};

}  // namespace

std::unique_ptr<model> load_decoder(const dense_config& config, std::int32_t vocabulary,
                                    const model_setup& setup,
                                    const std::function<weight_table(weights&)>& declare) {
  return std::make_unique<decoder>(config, vocabulary, setup, declare);
}

}  // namespace troupe::worker::dense
