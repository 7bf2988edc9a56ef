#include "troupe/actors/worker/device_worker.hpp"

#include <algorithm>

#include "troupe/actors/worker/device_choice.hpp"
#include "troupe/kernels/cpu/host_resources.hpp"

namespace troupe::worker {
namespace {

constexpr std::int64_t gibibyte = std::int64_t{1} << 30;
/// Left free for what the CUDA driver allocates later: kernel images and graphs.
constexpr std::int64_t gpu_reserve_bytes = gibibyte;
/// A CPU shares its memory with other programs, so by default the pool takes a small part.
constexpr std::int64_t cpu_pool_divisor = 8;
constexpr std::int64_t cpu_pool_limit_bytes = 2 * gibibyte;
/// A prompt is scored in pieces of `step_limits::sequences` rows; fewer would waste the head.
constexpr std::int32_t least_logit_rows = 64;

kernels::step_limits limits_of(const worker_settings& settings) {
  const auto chain_tokens = std::min({max_batch_chain_tokens, settings.chunked_prefill_size,
                                      settings.max_running_requests * max_chain_tokens});
  return {.tokens = settings.chunked_prefill_size,
          .sequences = std::max(settings.max_running_requests, least_logit_rows),
          .checkpoints = max_batch_checkpoints,
          .chain_tokens = settings.speculates ? chain_tokens : 0,
          .journals = settings.max_running_requests < journal_keeper::fewest_decodes
                          ? 0
                          : settings.max_running_requests};
}

attention_policy policy_of(const worker_settings& settings) {
  return {.path = settings.mla_path,
          .prefix_chunk_rows = std::min(settings.mla_prefix_chunk_size, settings.max_context),
          .max_tokens = settings.chunked_prefill_size};
}

std::unique_ptr<kernels::backend> open_device(const worker_site& site,
                                              const worker_settings& settings,
                                              const kernels::step_limits& limits) {
  if (choose_device(settings.device) == device_kind::cuda) {
    return kernels::make_cuda_backend(limits, {.device = site.gpu,
                                               .graphs = !settings.disable_cuda_graph,
                                               .portable_kernels = settings.portable_kernels});
  }
  const auto share = std::max(kernels::cpu::usable_cores() / settings.ranks_on_device, 1);
  return kernels::make_cpu_backend(limits, site.cpu_threads > 0 ? site.cpu_threads : share);
}

/// Without the model's identity.
std::optional<disk_site> open_disk(const worker_settings& settings) {
  if (settings.cache_dir.empty()) {
    return std::nullopt;
  }
  return disk_site{open_cache_root(settings.cache_dir), settings.cache_dir_size};
}

}  // namespace

device_worker::device_worker(const worker_site& site, const worker_settings& settings,
                             const model_config& config, const kernels::all_gather& exchange,
                             std::function<void()> wake_up)
    : settings_(settings),
      limits_(limits_of(settings)),
      wake_up_(std::move(wake_up)),
      disk_(open_disk(settings)),
      identity_(disk_ ? std::make_unique<model_identity>(site.model_path, settings) : nullptr),
      device_(open_device(site, settings, limits_)),
      ranks_(kernels::make_collective(*device_, settings.shard, exchange)),
      runner_(
          config,
          {*device_,
           *ranks_,
           settings.shard,
           {site.model_path, settings.load_format, settings.show_progress, settings.quantization},
           limits_,
           policy_of(settings)},
          settings),
      geometry_(runner_.geometry()),
      binding_(geometry_, {.tokens = limits_.tokens,
                           .seats = settings.max_running_requests,
                           .context = settings.max_context,
                           .vocabulary = config.vocab_size,
                           .chain_tokens = limits_.chain_tokens,
                           .has_draft_head = runner_.has_draft_head()}),
      side_stream_(kernels::make_side_stream(*device_)) {
  if (const auto identity = std::move(identity_)) {
    disk_->model = identity->finish(geometry_, device_->is_gpu());
  }
  if (settings.shard.ranks > 1) {
    exchange({});  // Ranks that share a device must all have their memory before any measures it.
  }
}

device_worker::~device_worker() {
  if (tiers_) {
    tiers_->copier.abandon();
  }
  ranks_.reset();  // Early, since a step in flight may be waiting for a rank that is gone.
  for (const auto& step : in_flight_) {
    step.outcome.wait();
  }
}

worker_report device_worker::report() {
  device_->synchronize();
  auto memory = device_->measure_memory();
  memory.total_bytes /= settings_.ranks_on_device;
  memory.free_bytes /= settings_.ranks_on_device;
  worker_report report{.geometry = geometry_,
                       .free_bytes = memory.free_bytes,
                       .device = device_->is_gpu() ? "cuda" : "cpu",
                       .device_name = device_->device_name(),
                       .cost = runner_.cost(),
                       .host = measure_host(*side_stream_, settings_.ranks_on_host),
                       .has_draft_head = runner_.has_draft_head()};
  if (!device_->is_gpu()) {
    report.suggested_bytes = std::min(memory.free_bytes / cpu_pool_divisor, cpu_pool_limit_bytes);
    return report;
  }
  report.free_bytes = std::max<std::int64_t>(memory.free_bytes - gpu_reserve_bytes, 0);
  report.suggested_bytes = report.free_bytes;
  if (const auto fraction = settings_.mem_fraction_static) {
    const auto share =
        static_cast<std::int64_t>(*fraction * static_cast<double>(memory.total_bytes));
    report.suggested_bytes =
        std::clamp<std::int64_t>(share - runner_.weight_bytes(), 0, report.free_bytes);
  }
  return report;
}

void device_worker::bind(const bind_worker& binding, const report_handler& on_report) {
  binding_.bind(binding);
  queue_draws(
      /*for_any_token=*/true);  // The other ranks have queued these steps, and wait in them.
  while (!in_flight_.empty()) {
    finish_oldest();
  }
  finished_.clear();
  tiers_.reset();
  if (pool_) {  // Graphs hold its address.
    TROUPE_ENSURE(binding.pool_bytes <= pool_->bytes());
  } else {
    pool_.emplace(*device_, geometry_, binding.pool_bytes);
  }
  device_->synchronize();
  if (binding.host_bytes > 0) {
    const auto in_epoch = [on_report, epoch = binding.identity.epoch](tier_report report) {
      report.epoch = epoch;
      on_report(std::move(report));
    };
    tiers_.emplace(*side_stream_, *pool_, binding, disk_, in_epoch, wake_up_);
  }
}

void device_worker::forward(const batch& work) {
  binding_.admit(work);
  if (tiers_) {
    tiers_->memory.set_busy(true);
  }
  undrawn_ ? waiting_.push_back(work) : queue_pass(work);
  queue_draws(/*for_any_token=*/false);
}

void device_worker::sample(step_masks masks) {
  masks_[{masks.epoch, masks.step}] = std::move(masks.masks);
  queue_draws(/*for_any_token=*/false);
}

void device_worker::queue_transfers(const batch& work) {
  runner_.queue_catch_up(work, pool_.value());
  for (const auto& transfer : work.transfers) {
    std::visit(
        [this]<class Transfer>(const Transfer& held) {
          if constexpr (std::is_same_v<Transfer, host_copy>) {
            tiers_.value().copier.start(held);
          } else if constexpr (std::is_same_v<Transfer, copy_fence>) {
            TROUPE_ENSURE(held.job <= tiers_.value().copier.last_started());
            tiers_->copier.await(held.job);
          } else {
            pool_->apply(held);
          }
        },
        transfer);
  }
  for (const auto& job : work.disk_jobs) {
    tiers_.value().disk.value().start(job);
  }
}

void device_worker::queue_pass(const batch& work) {
  if (work.sequences.empty()) {
    queue_transfers(work);
    return;
  }
  if (in_flight_.size() == max_steps_in_flight) {
    finish_oldest();
  }
  device_->begin_step();
  queue_transfers(work);
  undrawn_ = {work.identity.epoch, work.step, runner_.queue_pass(work, pool_.value())};
}

/// Goes on with the waiting batches, until one lacks its masks.
void device_worker::queue_draws(bool for_any_token) {
  while (undrawn_) {
    const std::pair key(undrawn_->epoch, undrawn_->step);
    const auto masks = masks_.find(key);
    if (masks == masks_.end() && !undrawn_->queued.sampling.masked.empty() && !for_any_token) {
      return;
    }
    runner_.queue_draws(undrawn_->queued, pool_.value(),
                        masks == masks_.end() ? nullptr : &masks->second);
    masks_.erase(masks_.begin(), masks_.upper_bound(key));

    auto outcome = std::make_shared<std::promise<kernels::step_outcome>>();
    undrawn_->outcome = outcome->get_future();
    device_->end_step([outcome, wake_up = wake_up_](const kernels::step_outcome& done) {
      outcome->set_value(done);
      wake_up();
    });
    in_flight_.push_back(*std::exchange(undrawn_, std::nullopt));
    while (!undrawn_ && !waiting_.empty()) {
      queue_pass(waiting_.front());
      waiting_.pop_front();
    }
  }
}

std::vector<step_result> device_worker::take_results() {
  while (!in_flight_.empty() && in_flight_.front().outcome.wait_for(std::chrono::seconds(0)) ==
                                    std::future_status::ready) {
    finish_oldest();
  }
  if (tiers_) {
    tiers_->copier.await(0);  // Throws if a copy has failed.
    tiers_->memory.set_busy(undrawn_ || !in_flight_.empty());
  }
  return std::exchange(finished_, {});
}

void device_worker::finish_oldest() {
  auto step = std::move(in_flight_.front());
  in_flight_.pop_front();
  const auto outcome = step.outcome.get();
  if (outcome.error) {
    throw failure(outcome.error->code, outcome.error->message);
  }
  finished_.push_back({.step = step.step,
                       .sequences = step.queued.sampling.read(),
                       .device_us = outcome.device_us,
                       .experts_per_layer = step.queued.experts_per_layer()});
}

}  // namespace troupe::worker
