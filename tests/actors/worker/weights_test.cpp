#include "troupe/actors/worker/models/dense_families.hpp"
#include "troupe/actors/worker/models/kimi_linear_weights.hpp"
#include "troupe/actors/worker/weights/model_files.hpp"
#include "troupe/actors/worker/weights/weight_loader.hpp"
#include "troupe/config/model_config.hpp"
#include "troupe/tests/support/expect_failure.hpp"
#include "troupe/tests/support/model_copy.hpp"

namespace troupe::worker {
namespace {

using testing::fails_with;
using testing::model_copy;

constexpr const char* released_config = "../shared/data/kimi-linear-48b";
constexpr const char* first_shard = "model-00001-of-00002.safetensors";

weight_table table_of(const std::filesystem::path& folder, kimi::weights& weights) {
  const auto config = read_model_config(folder);
  return kimi::declare_weights(std::get<kimi_linear_config>(config.family), config.vocab_size, {},
                               weights);
}

void check_released_totals(const char* folder) {
  kimi::weights weights;
  const auto totals = table_of(folder, weights).released_totals();
  BOOST_TEST(totals.tensors == 20'493);
  BOOST_TEST(totals.bytes == 98'245'528'576);
}

auto loading(const model_copy& model) {
  return [&] {
    kimi::weights weights;
    const auto device = kernels::make_cpu_backend({}, 1);
    load_weights(table_of(model.folder(), weights), *device, {model.folder()});
  };
}

bool has_released_config(boost::unit_test::test_unit_id /*test*/) {
  return std::filesystem::exists(released_config);
}

BOOST_AUTO_TEST_SUITE(weights)

BOOST_AUTO_TEST_CASE(the_preset_adds_up_to_the_released_checkpoint) {
  check_released_totals(testing::preset_48b);
}

BOOST_AUTO_TEST_CASE(so_does_the_released_config,
                     *boost::unit_test::precondition(has_released_config)) {
  check_released_totals(released_config);
}

BOOST_AUTO_TEST_CASE(the_llama_preset_has_the_released_number_of_parameters) {
  const auto config = read_model_config(testing::preset_llama);
  dense::weights weights;
  const auto totals =
      dense::declare_weights(std::get<llama_config>(config.family), config.vocab_size, {}, weights)
          .released_totals();
  BOOST_TEST(totals.tensors == 291);
  BOOST_TEST(totals.bytes == 2 * 8'030'261'248);
}

BOOST_AUTO_TEST_CASE(ranks_that_outnumber_the_key_heads_share_them_in_order) {
  const dense_config config{.hidden_size = 8, .heads = 8, .key_heads = 2, .head_size = 64};
  for (std::int32_t rank = 0; rank < 8; ++rank) {
    const auto rows = dense::key_head_tensor("k_proj", config, {rank, 8}).rows;
    BOOST_TEST(rows.first == (rank < 4 ? 0 : 64));
    BOOST_TEST(rows.count == 64);
  }
}

BOOST_AUTO_TEST_CASE(a_tensor_may_have_another_prefix_and_an_offset) {
  auto respelled = norm_tensor("model.text.norm", 128);
  respelled.offset = 1;
  const float* stored = nullptr;
  const float* shifted = nullptr;
  weight_table table;
  table.add(stored, {norm_tensor("model.norm", 128)});
  table.add(shifted, {respelled});
  table.allow_prefix("model.text.", "model.");
  table.allow_unused("");
  const auto device = kernels::make_cpu_backend({}, 1);
  const auto memory = load_weights(table, *device, {testing::demo_model});
  BOOST_TEST(shifted[127] == stored[127] + 1);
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
  BOOST_TEST(refuses(first_shard, "\"BF16\"", "\"F16\" ", "only BF16 and F32"));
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

BOOST_AUTO_TEST_CASE(a_window_holds_the_values_of_the_whole) {
  const auto whole = linear_tensor("lm_head", 1024, 128);
  const auto device = kernels::make_cpu_backend({}, 1);
  for (const auto format : {load_format::safetensors, load_format::dummy}) {
    kernels::matrix<const kernels::bf16> all;
    kernels::matrix<const kernels::bf16> rows;
    kernels::matrix<const kernels::bf16> corner;
    weight_table table;
    table.add(all, {whole});
    table.add(rows, {whole.row_shard(1, 4)});
    table.add(corner, {whole.row_shard(1, 4).column_shard(1, 2)});
    table.allow_unused("model.");
    const auto memory = load_weights(table, *device, {testing::demo_model, format});
    BOOST_TEST_REQUIRE(corner.rows == 256);
    BOOST_TEST_REQUIRE(corner.columns == 64);
    for (int row = 0; row < corner.rows; row += 51) {
      BOOST_TEST(rows.row(row)[70].bits == all.row(256 + row)[70].bits);
      BOOST_TEST(corner.row(row)[6].bits == all.row(256 + row)[70].bits);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_model_too_large_for_the_device_is_refused_before_loading) {
  kernels::matrix<const kernels::bf16> view;
  weight_table table;
  table.add(view, {linear_tensor("huge", 1 << 24, 1 << 24)});
  const auto device = kernels::make_cpu_backend({}, 1);
  BOOST_TEST(fails_with("the model's weights take 512.0 TiB",
                        [&] { load_weights(table, *device, {.format = load_format::dummy}); }));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::worker
