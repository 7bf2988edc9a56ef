#include "troupe/actors/tokenizer/helper_pool.hpp"

#include <utility>

namespace troupe::tokenizer {
namespace {

encoded_prompt perform(const model_tokenizer& model, const encode_prompt& work) {
  return model.encode(work);
}

detokenized perform(const model_tokenizer& model, const detokenize_request& work) {
  return {model.decode(work)};
}

// A job's size, in bytes of text that take about as long.

std::size_t size_of(const chat_prompt& chat) {
  constexpr std::size_t frame_bytes = 16;
  auto bytes = chat.tools.size() + chat.template_arguments.size();
  for (const auto& message : chat.messages) {
    bytes += frame_bytes + message.role.size() + message.name.size() + message.content.size() +
             message.reasoning.size() + message.tool_call_id.size() +
             message.generated_tokens.size();
    for (const auto& call : message.tool_calls) {
      bytes += frame_bytes + call.id.size() + call.name.size() + call.arguments.size();
    }
  }
  return bytes;
}

std::size_t size_of(const encode_prompt& work) {
  if (const auto* chat = std::get_if<chat_prompt>(&work.prompt)) {
    return size_of(*chat);
  }
  const auto* raw = std::get_if<text_prompt>(&work.prompt);
  return raw != nullptr ? raw->text.size() : std::get<token_prompt>(work.prompt).tokens.size();
}

std::size_t size_of(const detokenize_request& work) {
  return work.tokens.size();
}

class helper_shell {
public:
  helper_shell(helper_actor::pointer /*self*/, std::shared_ptr<const model_tokenizer> model)
      : model_(std::move(model)) {}

  helper_actor::behavior_type make_behavior() {
    return {[this](const encode_prompt& work) { return answer<encoded_prompt>(work); },
            [this](const detokenize_request& work) { return answer<detokenized>(work); }};
  }

private:
  template <class Result, class Work>
  caf::result<Result> answer(const Work& work) const {
    try {
      return perform(*model_, work);
    } catch (const std::exception& thrown) {
      return to_caf_error(to_error(thrown));
    }
  }

  std::shared_ptr<const model_tokenizer> model_;
};

}  // namespace

helper_pool::helper_pool(tokenizer_actor::pointer self,
                         std::shared_ptr<const model_tokenizer> model, std::size_t max_waiting)
    : self_(self), model_(std::move(model)), max_waiting_(max_waiting) {
  for (auto& queue : classes_) {
    while (queue.idle.size() < helpers_per_class) {
      helpers_.push_back(
          compat::spawn<helper_actor, helper_shell, caf::detached>(self_->system(), model_));
      queue.idle.push_back(helpers_.back());
    }
  }
}

helper_pool::~helper_pool() {
  for (const auto& helper : helpers_) {
    caf::anon_send_exit(helper, caf::exit_reason::user_shutdown);
  }
}

template <class Result, class Work>
void helper_pool::run(job_id id, const job_owner& owner, Work work,
                      std::function<void(Result&)> done, on_failure failed) {
  const auto bytes = size_of(work);
  if (bytes <= max_inline_bytes) {
    Result result;
    try {
      result = perform(*model_, work);
    } catch (const std::exception& thrown) {
      failed(to_error(thrown));
      return;
    }
    done(result);
    return;
  }
  auto& queue = bytes <= max_ordinary_bytes ? classes_.front() : classes_.back();
  if (queue.idle.empty() && queue.waiting.count(owner.tenant) >= max_waiting_) {
    failed({errc::overloaded, "too many long prompts are waiting to be tokenized"});
    return;
  }
  auto start = [this, id, &queue, work = std::move(work),
                done = std::move(done)](const helper_actor& helper) mutable {
    compat::request(self_, helper, std::move(work))
        .then(
            [this, id, &queue, helper, done](Result& result) {
              if (retire(id, queue, helper)) {
                done(result);
              }
            },
            [this, id, &queue, helper](const caf::error& cause) {
              if (const auto entry = retire(id, queue, helper)) {
                entry.mapped().failed(from_caf_error(cause));
              }
            });
  };
  jobs_.emplace(id, job{std::move(start), std::move(failed)});
  queue.waiting.push(owner, id);
  start_waiting_jobs(queue);
}

template void helper_pool::run(job_id, const job_owner&, encode_prompt,
                               std::function<void(encoded_prompt&)>, on_failure);
template void helper_pool::run(job_id, const job_owner&, detokenize_request,
                               std::function<void(detokenized&)>, on_failure);

void helper_pool::cancel(job_id id) {
  if (jobs_.erase(id) == 0) {
    return;
  }
  for (auto& queue : classes_) {
    queue.waiting.erase(id);
  }
}

void helper_pool::fail_all(const error& cause) {
  for (auto& queue : classes_) {
    queue.waiting = {};
  }
  for (const auto& [id, open] : std::exchange(jobs_, {})) {
    open.failed(cause);
  }
}

void helper_pool::start_waiting_jobs(size_class& queue) {
  while (!queue.idle.empty() && !queue.waiting.empty()) {
    jobs_.at(queue.waiting.pop()).start(queue.idle.back());
    queue.idle.pop_back();
  }
}

std::map<job_id, helper_pool::job>::node_type helper_pool::retire(job_id id, size_class& queue,
                                                                  const helper_actor& helper) {
  queue.idle.push_back(helper);
  start_waiting_jobs(queue);
  return jobs_.extract(id);
}

}  // namespace troupe::tokenizer
