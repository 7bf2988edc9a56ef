#include "troupe/actors/worker/decoder/block.hpp"

namespace troupe::worker {

using namespace kernels;

namespace {

/// The two matrix products around a block's core, with their work memory.
class outer_products {
public:
  outer_products(stack_id in, stack_id out, const block_context& context)
      : device_(context.setup.device),
        in_(context.weights.pieces(in)),
        out_(context.weights.pieces(out)) {
    const auto& limits = context.setup.limits;
    projected_ =
        context.work.reserve<bf16>("projected", limits.tokens, context.reserve_products(in_));
    mixed_ = context.work.reserve<bf16>("mixed", limits.tokens, out_.front().columns);
    selected_ = context.work.reserve<bf16>(
        "selected", std::min(limits.tokens, limits.sequences + limits.chain_tokens),
        std::max(projected_.columns, mixed_.columns));
    context.reserve_products(out_);
  }

  std::int32_t projected_columns() const { return projected_.columns; }
  matrix<bf16> mixed(std::int32_t rows) const { return mixed_.view(rows); }

  matrix<bf16> project_in(matrix<const bf16> x) const {
    device_.stacked_linear({projected_.view(x.rows), x, in_, /*padded=*/true});
    return projected_.view(x.rows);
  }

  void project_out(matrix<bf16> out, matrix<const bf16> mixed) const {
    if (!out.empty()) {
      device_.stacked_linear({out, mixed, out_, /*padded=*/true});
    }
  }

  /// The step's `kept_rows` of `projected` or `mixed`.
  matrix<bf16> select_kept(matrix<const bf16> all, const step_tables& tables) const {
    const auto selected = selected_.view(tables.result_rows);
    const auto padded = static_cast<std::int32_t>(all.stride);
    device_.select_rows({selected.column_range(0, padded), all, tables.kept_rows});
    return selected.column_range(0, all.columns);
  }

private:
  backend& device_;
  weight_pieces in_;
  weight_pieces out_;
  work_matrix<bf16> projected_{};
  work_matrix<bf16> mixed_{};
  work_matrix<bf16> selected_{};
};

}  // namespace

std::int32_t block_context::reserve_products(weight_pieces pieces) const {
  std::int32_t rows = 0;
  for (const auto& piece : pieces) {
    setup.device.reserve_linear(piece);
    rows += piece.rows;
  }
  return rows;
}

block_pass block_context::over_state(stack_id in, stack_id out, block_core core,
                                     block_fold fold) const {
  const outer_products products(in, out, *this);
  const auto kept = work.reserve<bf16>("chains " + std::to_string(folds.size()),
                                       setup.limits.chain_tokens, products.projected_columns());
  folds.push_back({std::move(fold), kept});
  return [products, kept, core = std::move(core), &device = setup.device](
             matrix<bf16> result, matrix<const bf16> x, const forward_step& step) {
    const auto projected = products.project_in(x);
    const auto mixed = products.mixed(x.rows);
    core(mixed, projected, step);
    const auto padded = static_cast<std::int32_t>(projected.stride);
    device.select_rows({kept.view(step.tables.chain_rows()).column_range(0, padded),
                        step.tables.of_chains(projected)});
    products.project_out(result,
                         result.rows == x.rows ? mixed : products.select_kept(mixed, step.tables));
  };
}

block_pass block_context::over_pages(stack_id in, stack_id out, block_store store,
                                     block_core core) const {
  return
      [products = outer_products(in, out, *this), store = std::move(store), core = std::move(core)](
          matrix<bf16> result, matrix<const bf16> x, const forward_step& step) {
        const auto projected = products.project_in(x);
        const auto mixed = products.mixed(result.rows);
        store(projected, step);
        if (result.rows == x.rows) {
          core(mixed, projected, step);
        } else if (!result.empty()) {
          core(mixed, products.select_kept(projected, step.tables),
               {step.tables.for_kept_attention(), step.pool, step.seats});
        }
        products.project_out(result, mixed);
      };
}

}  // namespace troupe::worker
