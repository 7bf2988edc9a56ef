// Grouped-query attention. In a page, keys are [head_size, tokens] and values [tokens, head_size],
// so both products of attention take their right operand as it lies.
#include "troupe/kernels/gqa.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "troupe/kernels/cpu/cpu_backend.hpp"
#include "troupe/kernels/cpu/matmul.hpp"
#include "troupe/kernels/cpu/running_attention.hpp"
#include "troupe/kernels/cpu/simd.hpp"

namespace troupe::kernels::cpu {
namespace {

/// A cache line of a key tile holds this many tokens, so one thread should write them all.
constexpr std::int32_t stored_together = 32;
constexpr std::int32_t strip_queries = 48;
/// A context is shared out among threads only in parts of at least this many pages.
constexpr std::int32_t least_part_pages = 2;
static_assert(running_attention::tile_keys == page_tokens);

using head_vector = std::array<float, gqa_max_head_size>;

/// One token's angles.
struct rotation {
  std::int32_t pairs;
  std::array<float, gqa_max_head_size / 2> cosines;
  std::array<float, gqa_max_head_size / 2> sines;

  rotation(const gqa_encoding& encoding, std::int32_t position) : pairs(encoding.pairs) {
    for (std::int32_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * encoding.frequencies[pair];
      cosines[pair] = encoding.rotary_factor * std::cos(angle);
      sines[pair] = encoding.rotary_factor * std::sin(angle);
    }
  }
};

TROUPE_VECTORIZED void encode(bf16* head, std::int32_t size, const float* bias, const float* norm,
                              float epsilon, const rotation& turn) {
  head_vector values;
  floats squares{};
  for (std::int32_t at = 0; at < size; at += vector_width) {
    const floats given = load(head + at) + (bias == nullptr ? floats{} : load(bias + at));
    store(&values[at], given);
    squares += given * given;
  }
  if (norm != nullptr) {
    const float scale = 1 / std::sqrt(sum(squares) / static_cast<float>(size) + epsilon);
    for (std::int32_t at = 0; at < size; at += vector_width) {
      store(&values[at], load(&values[at]) * scale * load(norm + at));
    }
  }
  for (std::int32_t pair = 0; pair < turn.pairs; ++pair) {
    const float first = values[pair];
    const float second = values[turn.pairs + pair];
    values[pair] = first * turn.cosines[pair] - second * turn.sines[pair];
    values[turn.pairs + pair] = second * turn.cosines[pair] + first * turn.sines[pair];
  }
  for (std::int32_t at = 0; at < size; at += vector_width) {
    store(head + at, load(&values[at]));
  }
}

void file_token(const gqa_store_op& op, row_slot slot, const bf16* keys) {
  const std::int64_t size = op.shape.head_size;
  const bf16* values = keys + op.shape.key_heads * size;
  for (std::int32_t head = 0; head < op.shape.key_heads; ++head, keys += size, values += size) {
    bf16* const column = op.shape.keys(op.cache, slot.page, head) + slot.row;
    for (std::int64_t channel = 0; channel < size; ++channel) {
      column[channel * page_tokens] = keys[channel];
    }
    std::copy_n(values, size, op.shape.values(op.cache, slot.page, head) + slot.row * size);
  }
}

void store_token(const gqa_store_op& op, std::int32_t token) {
  const auto [heads, key_heads, size] = op.shape;
  const gqa_encoding& encoding = op.encoding;
  const rotation turn(encoding, op.positions[token]);
  bf16* const row = op.qkv.row(token);
  std::int32_t at = 0;
  for (std::int32_t head = 0; head < heads + key_heads; ++head, at += size) {
    encode(row + at, size, encoding.bias == nullptr ? nullptr : encoding.bias + at,
           head < heads ? encoding.query_norm : encoding.key_norm, encoding.norm_epsilon, turn);
  }
  for (; encoding.bias != nullptr && at < op.qkv.columns; ++at) {
    row[at] = to_bf16(to_float(row[at]) + encoding.bias[at]);
  }
  if (op.cache.base != nullptr) {
    file_token(op, op.slots[token], row + op.shape.query_width());
  }
}

TROUPE_VECTORIZED void widen(float* to, const bf16* from, std::int32_t size) {
  for (std::int32_t at = 0; at < size; at += vector_width) {
    store(to + at, load(from + at));
  }
}

TROUPE_VECTORIZED void apply_gates(bf16* to, const float* from, const bf16* gates,
                                   std::int32_t size) {
  for (std::int32_t at = 0; at < size; at += vector_width) {
    store(to + at, load(from + at) * sigmoid(load(gates + at)));
  }
}

/// Queries of one sequence and one key head, which pass over its pages together. A query is one
/// head of one token; a sequence's queries count the group's heads token by token.
class strip {
public:
  strip(const gqa_attend_op& op, const paged_sequence& sequence, std::int32_t key_head,
        std::int32_t first_query)
      : op_(&op), sequence_(sequence), key_head_(key_head), first_query_(first_query) {}

  std::int32_t queries() const {
    return std::min(strip_queries, sequence_.tokens * op_->shape.group() - first_query_);
  }

  /// A part is every `parts`-th page.
  void attend(running_attention& attention, std::int32_t part, std::int32_t parts) const {
    const auto size = op_->shape.head_size;
    const gqa_scoring& scoring = op_->scoring;
    attention.reset(queries(), size, scoring.of_products(size));
    alignas(64) std::array<float, std::size_t{strip_queries} * gqa_max_head_size> query_storage;
    alignas(64) std::array<float, std::size_t{strip_queries} * page_tokens> score_storage;
    std::array<std::int32_t, strip_queries> seen;
    std::array<std::int32_t, strip_queries> visible;
    const matrix<float> widened{query_storage.data(), queries(), size, size};
    const matrix<float> scores{score_storage.data(), queries(), page_tokens, page_tokens};
    for (std::int32_t query = 0; query < widened.rows; ++query) {
      widen(widened.row(query), head_in(op_->queries, query), size);
      seen[query] = sequence_.context - sequence_.tokens + token_of(query) + 1;
      if (part == 0 && scoring.sinks != nullptr) {
        attention.start_with_sink(query, scoring.sinks[head_of(query)]);
      }
    }

    const std::int32_t end = seen[widened.rows - 1];
    for (std::int32_t first = part * page_tokens; first < end; first += parts * page_tokens) {
      const auto page = op_->pages[sequence_.first_page + first / page_tokens];
      for (std::int32_t query = 0; query < widened.rows; ++query) {
        visible[query] = seen[query] - first;
      }
      // Columns beyond the end get scores too, which `add_keys` overwrites.
      std::fill_n(scores.data, scores.rows * page_tokens, 0.0F);
      add_product(scores, widened,
                  {op_->shape.keys(op_->cache, page, key_head_), size, page_tokens, page_tokens});
      for (std::int32_t query = 0; first < scoring.first_key && query < widened.rows; ++query) {
        scores.row(query)[0] = running_attention::hidden_score;
      }
      attention.add_keys(scores, visible,
                         {op_->shape.values(op_->cache, page, key_head_),
                          std::min(page_tokens, end - first), size, size});
    }
  }

  void write(const running_attention& attention) const {
    for (std::int32_t query = 0; query < queries(); ++query) {
      if (op_->is_gated()) {
        head_vector mean;
        attention.mean(query, mean.data(), op_->scoring.out_scale);
        apply_gates(head_in(op_->out, query), mean.data(), head_in(op_->gates, query),
                    op_->shape.head_size);
      } else {
        attention.mean(query, head_in(op_->out, query), op_->scoring.out_scale);
      }
    }
  }

private:
  std::int32_t token_of(std::int32_t query) const {
    return (first_query_ + query) / op_->shape.group();
  }

  std::int64_t head_of(std::int32_t query) const {
    const auto group = op_->shape.group();
    return key_head_ * group + (first_query_ + query) % group;
  }

  template <class T>
  T* head_in(matrix<T> rows, std::int32_t query) const {
    return rows.row(sequence_.first_token + token_of(query)) +
           head_of(query) * op_->shape.head_size;
  }

  const gqa_attend_op* op_;
  paged_sequence sequence_;
  std::int32_t key_head_;
  std::int32_t first_query_;
};

/// A sequence's last strips come first: they see the most keys, and short ones should end the loop.
std::vector<strip> cut_into_strips(const gqa_attend_op& op) {
  std::vector<strip> strips;
  for (const paged_sequence& sequence : op.sequences.on_device()) {
    for (std::int32_t key_head = 0; key_head < op.shape.key_heads; ++key_head) {
      for (auto index = ceil_div(sequence.tokens * op.shape.group(), strip_queries); index-- > 0;) {
        strips.emplace_back(op, sequence, key_head, index * strip_queries);
      }
    }
  }
  return strips;
}

}  // namespace

void cpu_backend::gqa_store(const gqa_store_op& op) {
  threads_.for_each(ceil_div(op.qkv.rows, stored_together), [&](std::int32_t run) {
    const auto first = run * stored_together;
    for (auto token = first; token < std::min(first + stored_together, op.qkv.rows); ++token) {
      store_token(op, token);
    }
  });
}

void cpu_backend::gqa_attend(const gqa_attend_op& op) {
  if (op.out.empty()) {
    return;
  }
  const auto strips = cut_into_strips(op);
  const auto count = static_cast<std::int32_t>(strips.size());
  std::int32_t longest = 0;
  for (const paged_sequence& sequence : op.sequences.on_device()) {
    longest = std::max(longest, sequence.context);
  }
  // With two or more pieces of work for each thread, an odd one out costs little.
  const auto parts =
      std::clamp(pages_for(longest) / least_part_pages, 1, ceil_div(2 * threads_.size(), count));
  if (parts == 1) {
    threads_.for_each(count, [&](std::int32_t index) {
      thread_local running_attention attention;
      strips[index].attend(attention, 0, 1);
      strips[index].write(attention);
    });
    return;
  }

  thread_local std::vector<running_attention> storage;
  storage.resize(std::max<std::size_t>(storage.size(), strips.size() * parts));
  const std::span of_parts = storage;  // The helpers have storage of their own by that name.
  threads_.for_each(count * parts, [&](std::int32_t item) {
    strips[item / parts].attend(of_parts[item], item % parts, parts);
  });
  threads_.for_each(count, [&](std::int32_t index) {
    const auto own = of_parts.subspan(std::int64_t{index} * parts, parts);
    for (const running_attention& other : own.subspan(1)) {
      own.front().merge(other);
    }
    strips[index].write(own.front());
  });
}

}  // namespace troupe::kernels::cpu
