#include "troupe/actors/cache_manager/cache_manager_actor.hpp"

#include <optional>
#include <random>

#include "troupe/actors/cache_manager/batch_builder.hpp"
#include "troupe/actors/cache_manager/pool_sizing.hpp"

namespace troupe {
namespace {

/// Random, so that it differs between the engines of one process and between processes.
translator_id new_translator_id() {
  std::random_device entropy;
  return translator_id{std::uniform_int_distribution<std::uint64_t>{}(entropy)};
}

class cache_manager_shell {
public:
  cache_manager_shell(cache_manager_actor::pointer self, engine_options options,
                      cache_audits audits)
      : self_(self), options_(std::move(options)), audits_(audits) {}

  cache_manager_actor::behavior_type make_behavior() {
    return {
        [this](open_pool, worker_list& workers,
               const step_result_sink& results) -> caf::result<pool_opened> {
          fail_opening(to_caf_error({errc::unavailable, "the workers were replaced"}));
          workers_ = std::move(workers);
          ++identity_.epoch;
          opening_ = self_->make_response_promise<pool_opened>();
          load_models(results);
          return opening_;
        },
        [this](step_plan& plan) {
          return serve<step_planned>([&](auto& builder) { return step(builder, std::move(plan)); });
        },
        [this](step_masks& masks) {
          masks.epoch = identity_.epoch;
          compat::send(self_, workers_.front(), std::move(masks));
        },
        [this](get_stats) {
          return serve<cache_stats>([](auto& builder) { return builder.stats(); });
        },
        [this](flush_cache) {
          return serve<cache_flushed>([](auto& builder) {
            builder.flush();
            return cache_flushed{};
          });
        },
    };
  }

private:
  template <class Answer, class Work>
  caf::result<Answer> serve(Work work) {
    if (!builder_) {
      return to_caf_error({errc::unavailable, "the cache's pool is not open yet"});
    }
    try {
      return work(*builder_);
    } catch (const std::exception& thrown) {
      const caf::error reason = to_caf_error(to_error(thrown));
      self_->quit(reason);
      return reason;
    }
  }

  step_planned step(cache::batch_builder& builder, step_plan plan) {
    cache::built_step built = builder.build(std::move(plan));
    if (built.batch) {
      for (std::size_t rank = 1; rank < workers_.size(); ++rank) {
        compat::send(self_, workers_[rank], *built.batch);
      }
      compat::send(self_, workers_.front(), std::move(*built.batch));
    }
    if (audits_ == cache_audits::every_step) {
      builder.audit();
    }
    return std::move(built.planned);
  }

  /// A late answer from workers that have been replaced is ignored.
  template <class Answer>
  std::function<void(Answer&)> in_this_epoch(std::function<void(const Answer&)> handler) {
    return [this, epoch = identity_.epoch, handler = std::move(handler)](const Answer& answer) {
      if (epoch == identity_.epoch) {
        handler(answer);
      }
    };
  }

  void load_models(const step_result_sink& results) {
    reports_.resize(workers_.size());
    unanswered_ = workers_.size();
    for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
      compat::request(self_, workers_[rank], load_model{})
          .then(
              in_this_epoch<worker_report>([this, rank, results](const worker_report& report) {
                reports_[rank] = report;
                if (--unanswered_ == 0) {
                  size_and_bind(results);
                }
              }),
              in_this_epoch<caf::error>([this](const caf::error& cause) { fail_opening(cause); }));
    }
  }

  void size_and_bind(const step_result_sink& results) {
    pool_opened pool;
    try {
      pool = cache::size_pool(options_, reports_, builder_.has_value());
    } catch (const std::exception& thrown) {
      fail_opening(to_caf_error(to_error(thrown)));
      return;
    }
    unanswered_ = workers_.size();
    for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
      const bind_worker binding{.identity = identity_,
                                .geometry = pool.worker.geometry,
                                .pool_bytes = pool.pool_bytes,
                                .reports_results = rank == 0};
      compat::request(self_, workers_[rank], binding, results)
          .then(
              in_this_epoch<worker_bound>([this, pool](worker_bound) {
                if (--unanswered_ == 0) {
                  builder_.emplace(options_, pool, identity_,
                                   builder_ ? builder_->stats() : cache_stats{});
                  opening_.deliver(pool);
                }
              }),
              in_this_epoch<caf::error>([this](const caf::error& cause) { fail_opening(cause); }));
    }
  }

  void fail_opening(const caf::error& cause) {
    if (opening_.pending()) {
      opening_.deliver(cause);
    }
  }

  cache_manager_actor::pointer self_;
  engine_options options_;
  worker_list workers_;
  pool_identity identity_{.translator = new_translator_id()};
  cache_audits audits_;
  caf::typed_response_promise<pool_opened> opening_;
  std::vector<worker_report> reports_;
  std::size_t unanswered_ = 0;
  std::optional<cache::batch_builder> builder_;  ///< Set once every worker is bound.
};

}  // namespace

cache_manager_actor spawn_cache_manager(caf::actor_system& system, const engine_options& options,
                                        cache_audits audits) {
  if (options.detach_step_actors) {
    return compat::spawn<cache_manager_actor, cache_manager_shell, caf::detached>(system, options,
                                                                                  audits);
  }
  return compat::spawn<cache_manager_actor, cache_manager_shell>(system, options, audits);
}

}  // namespace troupe
