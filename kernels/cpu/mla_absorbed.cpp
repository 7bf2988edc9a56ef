#include <algorithm>
#include <array>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/running_attention.hpp"

namespace troupe::kernels::cpu {
namespace {

/// The operation takes this many tokens at a time, which bounds its memory.
constexpr std::int32_t window_tokens = 64;
constexpr std::int32_t strip_queries = 32;
/// A context is shared out among threads only in parts of at least this many pages.
constexpr std::int32_t least_part_pages = 4;
static_assert(running_attention::tile_keys == page_tokens);

/// Queries of one sequence that pass over its pages together. A query is one head of one token;
/// they are numbered from the window's start, head by head within a token.
struct strip {
  const paged_sequence* sequence;
  std::int32_t first_query;
  std::int32_t queries;
};

template <class T>
matrix<T> resized(std::vector<T>& storage, std::int32_t rows, std::int32_t columns) {
  storage.resize(std::int64_t{rows} * columns);
  return {storage.data(), rows, columns, columns};
}

/// One window's work, in the order of the public functions.
class absorbed_window {
public:
  absorbed_window(const mla_absorbed_op& op, std::int32_t first_token, std::int32_t threads)
      : op_(op),
        first_token_(first_token),
        tokens_(std::min(window_tokens, op.queries.rows - first_token)),
        heads_(op.queries.columns / mla_query_size) {
    const std::int32_t longest = cut_into_strips();
    parts_ = std::clamp(pages_for(longest) / least_part_pages, 1, ceil_div(threads, strips()));
    thread_local std::vector<bf16> queries;
    thread_local std::vector<float> means;
    thread_local std::vector<float> log_sums;
    queries_ = resized(queries, tokens_ * heads_, mla_row_size);
    means_ = resized(means, queries_.rows * parts_, mla_latent_size);
    log_sums_ = resized(log_sums, queries_.rows, parts_);
  }

  std::int32_t heads() const { return heads_; }
  std::int32_t strips() const { return static_cast<std::int32_t>(strips_.size()); }
  std::int32_t parts() const { return parts_; }

  void absorb(std::int32_t head) const {
    const auto given = op_.queries.row_range(first_token_, tokens_)
                           .column_range(head * mla_query_size, mla_query_size);
    thread_local std::vector<float> own_storage;
    thread_local std::vector<float> folded_storage;
    const auto own = resized(own_storage, tokens_, mla_key_size);
    const auto folded = resized(folded_storage, tokens_, mla_latent_size);
    std::fill(folded_storage.begin(), folded_storage.end(), 0.0F);
    for (std::int32_t token = 0; token < tokens_; ++token) {
      std::transform(given.row(token), given.row(token) + mla_key_size, own.row(token), to_float);
    }
    add_product(folded, own, op_.kv_up.row_range(head * mla_expanded_size, mla_key_size));
    for (std::int32_t token = 0; token < tokens_; ++token) {
      bf16* query = queries_.row(token * heads_ + head);
      std::transform(folded.row(token), folded.row(token) + mla_latent_size, query, to_bf16);
      std::copy_n(given.row(token) + mla_key_size, mla_shared_key_size, query + mla_latent_size);
    }
  }

  /// A part is every `parts()`-th page.
  void attend(std::int32_t strip_index, std::int32_t part) const {
    const auto [sequence, first_query, queries] = strips_[strip_index];
    std::array<float, std::size_t{strip_queries} * page_tokens> score_storage;
    std::array<std::int32_t, strip_queries> visible;
    const matrix<float> scores{score_storage.data(), queries, page_tokens, page_tokens};
    thread_local running_attention attention;
    attention.reset(queries, mla_latent_size, mla_score_scale);

    const std::int32_t end = rows_seen_by(*sequence, first_query + queries - 1);
    for (std::int32_t page = part; page < pages_for(end); page += parts_) {
      const std::int32_t first = page * page_tokens;
      const matrix<const bf16> rows{op_.cache.row(op_.pages[sequence->first_page + page], 0),
                                    std::min(page_tokens, end - first), mla_row_size,
                                    op_.cache.columns};
      for (std::int32_t query = 0; query < queries; ++query) {
        visible[query] = rows_seen_by(*sequence, first_query + query) - first;
      }
      matmul(scores.column_range(0, rows.rows), queries_.row_range(first_query, queries), rows);
      attention.add_keys(scores, visible, rows.column_range(0, mla_latent_size));
    }
    for (std::int32_t query = 0; query < queries; ++query) {
      attention.mean(query, means_.row((first_query + query) * parts_ + part));
      log_sums_.row(first_query + query)[part] = attention.log_sum(query);
    }
  }

  void project(std::int32_t head) const {
    thread_local running_attention merged;
    thread_local std::vector<bf16> latent_storage;
    const auto latents = resized(latent_storage, tokens_, mla_latent_size);
    merged.reset(tokens_, mla_latent_size, mla_score_scale);
    for (std::int32_t token = 0; token < tokens_; ++token) {
      const std::int32_t query = token * heads_ + head;
      for (std::int32_t part = 0; part < parts_; ++part) {
        merged.add_mean(token, means_.row(query * parts_ + part), log_sums_.row(query)[part]);
      }
      merged.mean(token, latents.row(token));
    }
    matmul(op_.out.row_range(first_token_, tokens_)
               .column_range(head * mla_value_size, mla_value_size),
           latents, op_.kv_up.row_range(head * mla_expanded_size + mla_key_size, mla_value_size));
  }

private:
  /// Returns the longest context among the strips.
  std::int32_t cut_into_strips() {
    std::int32_t longest = 0;
    for (const paged_sequence& sequence : op_.sequences.on_device()) {
      const std::int32_t first = sequence.first_token - first_token_;
      const std::int32_t end = std::min(first + sequence.tokens, tokens_) * heads_;
      for (std::int32_t query = std::max(first, 0) * heads_; query < end; query += strip_queries) {
        strips_.push_back({&sequence, query, std::min(strip_queries, end - query)});
        longest = std::max(longest, sequence.context);
      }
    }
    TROUPE_ENSURE(!strips_.empty());
    return longest;
  }

  std::int32_t rows_seen_by(const paged_sequence& sequence, std::int32_t query) const {
    const std::int32_t token = first_token_ + query / heads_ - sequence.first_token;
    return sequence.context - sequence.tokens + token + 1;
  }

  const mla_absorbed_op& op_;
  std::int32_t first_token_;
  std::int32_t tokens_;
  std::int32_t heads_;
  std::int32_t parts_ = 1;
  std::vector<strip> strips_;
  matrix<bf16> queries_;    ///< [queries, 576]
  matrix<float> means_;     ///< [queries * parts, 512]
  matrix<float> log_sums_;  ///< [queries, parts]
};

}  // namespace

void cpu_backend::mla_absorbed(const mla_absorbed_op& op) {
  for (std::int32_t first = 0; first < op.queries.rows; first += window_tokens) {
    const absorbed_window window(op, first, threads_.size());
    threads_.for_each(window.heads(), [&](std::int32_t head) { window.absorb(head); });
    threads_.for_each(window.strips() * window.parts(), [&](std::int32_t item) {
      window.attend(item / window.parts(), item % window.parts());
    });
    threads_.for_each(window.heads(), [&](std::int32_t head) { window.project(head); });
  }
}

}  // namespace troupe::kernels::cpu
