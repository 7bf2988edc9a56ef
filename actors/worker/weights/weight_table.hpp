// A model's tensors as data: what the checkpoint must hold, and how it is arranged on the device.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "troupe/kernels/tensor.hpp"
#include "troupe/protocol/inner/worker_settings.hpp"

namespace troupe::worker {

/// A window of a checkpoint's tensor. Extents of 1 are ignored, so a vector is [size, 1], and
/// [size, 1, 4] is [size, 4].
struct tensor_part {
  struct range {
    std::int32_t whole = 1;
    std::int32_t first = 0;
    std::int32_t count = whole;

    range share(std::int32_t index, std::int32_t shares) const {
      return {whole, first + index * (count / shares), count / shares};
    }
  };

  std::string name;
  range rows;
  range columns;
  bool released_as_float = false;
  float offset = 0;  ///< Added to a checkpoint's values. Only for a part that becomes float.
  // The distribution of dummy weights.
  float mean = 0;
  float deviation = 0;

  /// `count` of this part's rows, from its `first`.
  tensor_part row_run(std::int32_t first, std::int32_t count) const;

  /// The `index`-th of `shares` equal runs of this part's rows, or of its columns.
  tensor_part row_shard(std::int32_t index, std::int32_t shares) const;
  tensor_part column_shard(std::int32_t index, std::int32_t shares) const;

  tensor_part row_shard(model_shard shard) const { return row_shard(shard.rank, shard.ranks); }
  tensor_part column_shard(model_shard shard) const {
    return column_shard(shard.rank, shard.ranks);
  }

  std::int64_t elements() const { return std::int64_t{rows.count} * columns.count; }
};

/// A linear layer's [outputs, inputs], which scales a dummy input of deviation 1 by `gain`.
tensor_part linear_tensor(const std::string& layer, std::int32_t outputs, std::int32_t inputs,
                          float gain = 1);
tensor_part norm_tensor(const std::string& layer, std::int32_t size);

/// A rank's run of the vocabulary. Runs start at multiples of `row_alignment`; the last is shorter.
tensor_part::range vocabulary_share(std::int32_t vocabulary, model_shard shard);

class weight_table {
public:
  /// Parts of equal width, stacked by rows. Matrices stay bf16; small tensors become float.
  struct entry {
    std::variant<kernels::matrix<const kernels::bf16>*, const float**> view;
    std::vector<tensor_part> parts;

    bool is_float() const { return std::holds_alternative<const float**>(view); }
    std::int64_t device_bytes() const;
  };

  struct totals {
    std::int64_t tensors = 0;
    std::int64_t bytes = 0;
  };

  /// Loading points `view` at the stack, so it must stay where it is until then.
  void add(kernels::matrix<const kernels::bf16>& view, std::vector<tensor_part> parts);
  void add(const float*& view, std::vector<tensor_part> parts);

  /// Any other tensor in a checkpoint is an error: leaving it out could change the results.
  void allow_unused(std::string name_prefix) { unused_prefixes_.push_back(std::move(name_prefix)); }
  bool allows_unused(std::string_view name) const;

  /// The checkpoint may hold the tensor `copy`, but only with the bytes of `original`.
  void allow_copy(std::string copy, std::string original) {
    copies_.emplace(std::move(copy), std::move(original));
  }
  const std::map<std::string, std::string>& copies() const { return copies_; }

  /// A name that starts with `usual` may start with `other` instead.
  void allow_prefix(std::string usual, std::string other);
  /// That spelling of the name, or the name itself.
  std::string other_spelling(const std::string& name) const;

  const std::vector<entry>& entries() const { return entries_; }
  std::int64_t device_bytes() const;
  /// Of a checkpoint in the released layout.
  totals released_totals() const;

private:
  std::vector<entry> entries_;
  std::vector<std::string> unused_prefixes_;
  std::map<std::string, std::string> copies_;
  std::string usual_prefix_;
  std::string other_prefix_;
};

}  // namespace troupe::worker
