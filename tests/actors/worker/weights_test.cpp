#include "troupe/actors/worker/weights/model_files.hpp"
#include "troupe/actors/worker/weights/weight_loader.hpp"
#include "troupe/config/families/model_builder.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/tests/support/expect_failure.hpp"
#include "troupe/tests/support/model_copy.hpp"

namespace troupe::worker {
namespace {

using families::linear_tensor;
using families::norm_tensor;
using testing::fails_with;
using testing::model_copy;

constexpr const char* first_shard = "model-00001-of-00002.safetensors";

auto loading(const model_copy& model) {
  return [&] {
    const auto device = kernels::make_cpu_backend({}, 1);
    loaded_weights(read_model_config(model.folder()).spec->tensors, *device, {model.folder()});
  };
}

BOOST_AUTO_TEST_SUITE(weights)

BOOST_AUTO_TEST_CASE(a_tensor_may_have_another_prefix_and_an_offset) {
  tensor_table table{.unused_prefixes = {""}, .respellings = {{".text.", "."}}};
  const auto stored = table.add(stack_kind::floats, {norm_tensor("model.norm", 128)});
  const auto shifted = table.add(stack_kind::floats, {norm_tensor("model.text.norm", 128, 1)});
  const auto device = kernels::make_cpu_backend({}, 1);
  const loaded_weights loaded(table, *device, {testing::demo_model});
  BOOST_TEST(loaded.floats(shifted)[127] == loaded.floats(stored)[127] + 1);
}

BOOST_AUTO_TEST_CASE(a_damaged_shard_is_named) {
  const model_copy model;
  BOOST_CHECK_NO_THROW(loading(model)());
  const auto whole = model.read(first_shard);
  for (const std::size_t length : {std::size_t{4}, std::size_t{100}, whole.size() - 1}) {
    model.write(first_shard, whole.substr(0, length));
    BOOST_TEST(fails_with(std::string(first_shard) + " is truncated", loading(model)));
  }
  model.write(first_shard, "version https://git-lfs.github.com/spec/v1\n");
  BOOST_TEST(fails_with("Git LFS pointer", loading(model)));
  std::filesystem::remove(model.folder() / first_shard);
  BOOST_TEST(fails_with(std::string(first_shard) + " is missing", loading(model)));
}

BOOST_AUTO_TEST_CASE(a_tensor_that_does_not_fit_the_config_is_named) {
  const auto refuses = [](const char* file, const char* from, const char* to, const char* why) {
    const model_copy model;
    model.replace(file, from, to);
    return fails_with(why, loading(model));
  };
  BOOST_TEST(refuses("config.json", "\"hidden_size\": 128", "\"hidden_size\": 256",
                     "embed_tokens.weight has the shape [1024, 128]"));
  BOOST_TEST(refuses("config.json", "\"num_hidden_layers\": 5", "\"num_hidden_layers\": 4",
                     "has no place in the model"));
  BOOST_TEST(
      refuses(first_shard, "embed_tokens", "embed_tokenz", "embed_tokens.weight is missing"));
  BOOST_TEST(
      refuses(first_shard, "\"BF16\"", "\"I16\" ", "is I16, but must be BF16 or F16 or F32"));
  BOOST_TEST(refuses(first_shard, "\"BF16\"", "\"I32\" ", "does not fit its bytes"));
  BOOST_TEST(refuses(first_shard, "\"BF16\"", "\"BF17\"", "the unknown dtype BF17"));
  BOOST_TEST(refuses(first_shard, "[1024,128]", "[1024,129]", "does not fit its bytes"));
}

BOOST_AUTO_TEST_CASE(a_tied_head_may_be_stored_only_as_a_copy) {
  const model_copy model;
  model.replace("config.json", "\"tie_word_embeddings\": false", "\"tie_word_embeddings\": true");
  BOOST_TEST(fails_with("lm_head.weight differs from model.embed_tokens.weight", loading(model)));

  const model_files files(testing::demo_model);
  const auto head = files.tensors().at("lm_head.weight").bytes;
  const auto embedding = files.tensors().at("model.embed_tokens.weight").bytes;
  for (const auto& file : std::filesystem::directory_iterator(model.folder())) {
    const auto name = file.path().filename().string();
    if (auto bytes = model.read(name); bytes.find(head) != std::string::npos) {
      model.write(name, bytes.replace(bytes.find(head), head.size(), embedding));
    }
  }
  BOOST_CHECK_NO_THROW(loading(model)());
}

BOOST_AUTO_TEST_CASE(a_ranks_part_holds_the_values_of_the_whole) {
  tensor_table table{.unused_prefixes = {"model."}};
  const auto add = [&](tensor_axis rows, tensor_axis columns) {
    return table.add(stack_kind::bf16, {linear_tensor("lm_head", rows, columns)});
  };
  const auto whole = add({1024}, {128});
  const auto odd_runs = add(by_heads(8, 64).within(1024, 64, 64), {128});
  const auto corner = add(by_width(1024), by_width(128));
  const auto device = kernels::make_cpu_backend({}, 1);
  for (const auto format : {load_format::safetensors, load_format::dummy}) {
    const loaded_weights loaded(shard_of(table, {1, 2}), *device, {testing::demo_model, format});
    const auto at = [&](stack_id id, int row, int column) {
      return loaded.bf16(id).row(row)[column].bits;
    };
    BOOST_TEST_REQUIRE(loaded.bf16(odd_runs).rows == 256);
    BOOST_TEST_REQUIRE(loaded.bf16(corner).columns == 64);
    for (int row = 0; row < 256; row += 51) {
      BOOST_TEST(at(odd_runs, row, 70) == at(whole, 512 + row / 64 * 128 + 64 + row % 64, 70));
      BOOST_TEST(at(corner, row, 6) == at(whole, 512 + row, 70));
    }
  }
}

BOOST_AUTO_TEST_CASE(a_model_too_large_for_the_device_is_refused_before_loading) {
  tensor_table table;
  table.add(stack_kind::any_format, {linear_tensor("huge", {1 << 24}, {1 << 24})});
  const auto device = kernels::make_cpu_backend({}, 1);
  BOOST_TEST(fails_with("the model's weights take 512.0 TiB",
                        [&] { loaded_weights(table, *device, {.format = load_format::dummy}); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
