// The client's Calls and Handles, against a broker that only keeps lists.
#include <map>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "client/src/link/calls.h"
#include "client/src/routes/handles.h"

namespace tensorbus::testing {
namespace {

using proto::HandleId;
using proto::RequestId;

class CallsModel : public detail::Notifier {
 public:
  void apply(std::uint8_t action, std::size_t number) {
    static constexpr std::array actions{&CallsModel::open,      &CallsModel::call,   &CallsModel::call,
                                        &CallsModel::answer,    &CallsModel::answer, &CallsModel::time_out,
                                        &CallsModel::leave,     &CallsModel::leave,  &CallsModel::close,
                                        &CallsModel::close_bus, &CallsModel::fork};
    (this->*actions.at(action % actions.size()))(number);
    for (const auto& [id, handle] : all_) {
      const bool is_in_use = has_call_on(unanswered_, id) || has_call_on(callers_, id);
      RC_ASSERT(handle->is_closed() == closed_.contains(id));
      RC_ASSERT(at_broker_.contains(id) == (!closed_.contains(id) || is_in_use));
    }
    for (const auto& [id, caller] : callers_) {
      RC_ASSERT(calls_.is_over(id) == !unanswered_.contains(id));
      // No wait on a closed handle is left for a later send to satisfy.
      if (closed_.contains(caller.handle) && unanswered_.contains(id)) RC_ASSERT(cancelled_.contains(id));
    }
  }

  void end_everything() {
    while (!unanswered_.empty()) answer(0);
    while (!callers_.empty()) leave(0);
    for (const auto& [id, handle] : all_) handles_.close(id);
    RC_ASSERT(at_broker_.empty() && calls_.empty() && handles_.inherited().empty());
  }

  void notify(const wire::Request& request) override {
    if (request.has_cancel()) cancelled_.insert(request.cancel());
    if (!request.has_close()) return;
    RC_ASSERT(!has_call_on(unanswered_, request.close()));
    RC_ASSERT(at_broker_.erase(request.close()) == 1U);
  }

 private:
  struct Caller {
    HandleId handle;
    std::shared_ptr<detail::Wait> wait;
  };
  using Callers = std::map<RequestId, Caller>;

  static auto nth(const auto& container, std::size_t number) {
    return *std::next(container.begin(), static_cast<std::ptrdiff_t>(number % container.size()));
  }

  static bool has_call_on(const Callers& callers, HandleId handle) {
    return std::ranges::any_of(callers, [&](const auto& entry) { return entry.second.handle == handle; });
  }

  void open(std::size_t number) {
    wire::Open request;
    request.set_role(static_cast<wire::Open::Role>(number % 3));
    const detail::SharedHandle handle = handles_.begin_open(request, &buses_.at(number % 2));
    RC_ASSERT(all_.emplace(request.handle(), handle).second);
    at_broker_.insert(handle->id);
    // Another thread closes the Bus before the reply comes.
    if (number % 7 == 0) close_bus(number);
    handles_.finish_open(*handle, {});
  }

  void call(std::size_t number) {
    if (all_.empty() || nth(all_, number).second->is_closed()) return;
    const detail::SharedHandle handle = nth(all_, number).second;
    wire::Request request;
    handles_.begin_call(handle->id);
    calls_.start(request);
    RC_ASSERT(request.id() > std::exchange(last_call_, request.id()));
    const Caller caller{handle->id,
                        std::make_shared<detail::Wait>(forever, [handle] { return handle->is_closed(); })};
    callers_[request.id()] = unanswered_[request.id()] = caller;
    calls_.begin_wait(request.id(), *caller.wait);
  }

  void answer(std::size_t number) {
    if (unanswered_.empty()) return;
    const auto [id, caller] = nth(unanswered_, number);
    unanswered_.erase(id);
    wire::Reply reply;
    reply.set_id(id);
    const std::optional<HandleId> source = calls_.answer(reply);
    RC_ASSERT(source.value_or(0) == (callers_.contains(id) ? 0 : caller.handle));
    if (source) handles_.end_call(*source);
  }

  void time_out(std::size_t number) {
    if (callers_.empty()) return;
    const auto [id, caller] = nth(callers_, number);
    calls_.end_wait(id);
    RC_ASSERT(caller.wait->cancelled == cancelled_.contains(id));
    RC_ASSERT(caller.wait->cancelled || !unanswered_.contains(id));
  }

  // With its reply, or without.
  void leave(std::size_t number) {
    if (callers_.empty()) return;
    time_out(number);
    const auto [id, caller] = nth(callers_, number);
    callers_.erase(id);
    if (unanswered_.contains(id)) {
      calls_.abandon(id, caller.handle);
      RC_ASSERT(calls_.has_abandoned(caller.handle));
      return;
    }
    RC_ASSERT(calls_.finish(id).value_or(wire::Reply()).id() == id);
    handles_.end_call(caller.handle);
  }

  void close(std::size_t number) {
    if (all_.empty()) return;
    closed_.insert(nth(all_, number).first);
    handles_.close(nth(all_, number).first);
    calls_.end_closed_waits();
  }

  void close_bus(std::size_t number) {
    for (const auto& [id, handle] : all_) {
      if (handle->opener == &buses_.at(number % 2)) closed_.insert(id);
    }
    handles_.close_all_of(&buses_.at(number % 2));
    calls_.end_closed_waits();
  }

  // The history goes on in the child, which has none of the callers.
  void fork(std::size_t /*number*/) {
    const std::vector<HandleId> inherited = handles_.inherited();
    at_broker_ = {inherited.begin(), inherited.end()};
    for (const auto& [id, handle] : all_) {
      if (handle->role == wire::Open::SUBSCRIBER) closed_.insert(id);
    }
    callers_.clear();
    unanswered_.clear();
    calls_.after_fork_in_child();
    handles_.after_fork_in_child();
  }

  detail::Calls calls_{*this};
  detail::Handles handles_{*this};

  std::array<char, 2> buses_{};
  std::map<HandleId, detail::SharedHandle> all_;
  std::set<HandleId> closed_;
  Callers callers_;
  RequestId last_call_ = 0;

  std::set<HandleId> at_broker_;
  Callers unanswered_;
  std::set<RequestId> cancelled_;
};

using CallsHistory = std::vector<std::pair<std::uint8_t, std::uint8_t>>;

RC_GTEST_PROP(ClientCalls, OnAnyHistoryEachReplyFindsItsCallAndAHandleOutlastsItsCalls,
              (const CallsHistory& history)) {
  CallsModel model;
  for (const auto& [action, number] : history) model.apply(action, number);
  model.end_everything();
}

}  // namespace
}  // namespace tensorbus::testing
