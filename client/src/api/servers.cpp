#include <tensorbus/bus.h>

#include "base/text.h"
#include "client/src/api/handle_calls.h"

namespace tensorbus {

struct detail::RequestState {
  using Kind = proto::Envelope::Kind;

  RequestState(std::shared_ptr<HandleOwner> its_server, proto::Envelope its_envelope, Value its_value)
      : server(std::move(its_server)), envelope(its_envelope), value(std::move(its_value)) {}
  RequestState(const RequestState&) = delete;
  RequestState& operator=(const RequestState&) = delete;
  ~RequestState() {
    if (is_over) return;
    const Lock lock(link().mutex());
    requests().end(envelope.call, Kind::remote_error, "the worker dropped the request unanswered");
  }

  [[nodiscard]] Link& link() const { return server->bus->link; }
  [[nodiscard]] OpenRequests& requests() const REQUIRES(connection_lock) {
    return server->bus->connection->requests();
  }
  [[nodiscard]] bool is_wanted() const REQUIRES(connection_lock) {
    return !server->handle->is_closed() && requests().is_wanted(envelope.call);
  }

  // False if nobody waits for an answer. One that is the last then ends the request all the same.
  bool begin_answer(Kind kind) REQUIRES(connection_lock) {
    if (is_over) throw base::invalid("the request has been answered, or put back");
    if (kind == Kind::part) link().read_events_now_and_then();
    const bool goes = is_wanted();
    if (kind == Kind::part) return goes;
    is_over = true;
    if (!goes && !server->handle->is_closed()) requests().end(envelope.call, Kind::end);
    return goes;
  }

  bool answer(Kind kind, const Value& answer, Copy copy, Stream stream) {
    OutgoingValue outgoing(*server->bus, answer, {.copy = copy, .stream = stream}, envelope.with_text());
    const CallLock lock(link());
    if (!begin_answer(kind)) return false;
    requests().answer(*server->handle, envelope.call, kind, outgoing.bundle(), outgoing.storages());
    return true;
  }

  bool end(Kind kind, std::string_view text) {
    const CallLock lock(link());
    if (!begin_answer(kind)) return false;
    requests().end(envelope.call, kind, text);
    return true;
  }

  const std::shared_ptr<HandleOwner> server;
  const proto::Envelope envelope;
  const Value value;
  bool is_over = false;  // Only changed under the lock.
};

namespace {

using detail::Handle;
using detail::RequestState;
using AnswerKind = proto::Envelope::Kind;

// A request that cannot be used is its caller's fault, and must not stop the worker. Nothing comes of it
// here.
std::vector<Value> receive_requests(const detail::HandleOwner& server, std::size_t most, detail::Wait& wait,
                                    detail::IncomingValues& incoming) REQUIRES(detail::connection_lock) try {
  return detail::receive(*server.bus, *server.handle, most, wait, incoming);
} catch (const Error& failure) {
  const auto spoiled =
      incoming.has_spoiled_first() ? proto::Envelope::of(incoming.metadata(0)) : std::nullopt;
  if (!spoiled) throw;
  detail::OpenRequests& requests = server.bus->connection->requests();
  requests.add(*server.handle, *spoiled);
  requests.end(spoiled->call, AnswerKind::remote_error, failure.what());
  return {};
}

}  // namespace

const Value& Request::value() const { return state_->value; }

bool Request::cancelled() const {
  const detail::Lock lock(state_->link().mutex());
  state_->link().read_events();
  return !state_->is_over && (state_->link().is_lost() || !state_->is_wanted());
}

bool Request::reply(const Value& answer, Copy copy, Stream stream) {
  return state_->answer(AnswerKind::answer, answer, copy, stream);
}

bool Request::send(const Value& part, Copy copy, Stream stream) {
  return state_->answer(AnswerKind::part, part, copy, stream);
}

bool Request::reply() { return state_->end(AnswerKind::end, {}); }

bool Request::fail(std::string_view why) { return state_->end(AnswerKind::remote_error, why); }

Server Bus::serve(std::string_view name, std::optional<std::size_t> capacity) {
  const auto server = detail::open_handle(state_, detail::open_request(wire::Open::WORKER, name, capacity));
  const detail::Lock lock(state_->link.mutex());
  server->handle->last_words = [&requests = state_->connection->requests()](const Handle& worker) REQUIRES(
                                   detail::connection_lock) {
    worker.ending == Handle::Ending::clean
        ? requests.end_all_of(worker, AnswerKind::remote_error,
                              "the worker closed with the request unanswered")
        : requests.end_all_of(worker, AnswerKind::worker_lost, "the worker that had the request has stopped");
  };
  return Server(server);
}

void Server::receive_into(std::vector<Request>& batch, std::size_t most, Timeout timeout) {
  const detail::BusState& bus = *state_->bus;
  Handle& worker = *state_->handle;
  detail::Wait wait = detail::wait_on(worker, timeout);
  const std::size_t before = batch.size();
  const detail::CallLock lock(bus.link);
  detail::OpenRequests& requests = bus.connection->requests();
  detail::call_on(bus, worker, [&]() REQUIRES(detail::connection_lock) {
    for (bool has_had_some = true; has_had_some && batch.size() == before;) {
      detail::IncomingValues incoming(bus.memory, worker.id);
      std::vector<Value> values = receive_requests(*state_, most, wait, incoming);
      has_had_some = incoming.count() > 0;
      for (std::size_t index = 0; index < values.size(); ++index) {
        const std::optional<proto::Envelope> envelope = proto::Envelope::of(incoming.metadata(index));
        if (!envelope) continue;
        requests.add(worker, *envelope);
        if (requests.is_wanted(envelope->call)) {
          batch.push_back(
              Request(std::make_shared<RequestState>(state_, *envelope, std::move(values[index]))));
        } else {
          requests.end(envelope->call, AnswerKind::end);
        }
      }
    }
  });
}

Request Server::recv(Timeout timeout) { return std::move(recv_many(1, timeout).front()); }

std::vector<Request> Server::recv_many(std::size_t most, Timeout timeout, Timeout window) {
  if (most == 0) throw base::invalid("recv_many needs room for at least one request");
  const detail::Countdown for_the_first(timeout);
  std::vector<Request> batch;
  while (batch.empty()) {
    receive_into(batch, most, for_the_first.left());
    if (batch.empty())
      throw base::error(ErrorCode::timeout, "no request came to {} in time",
                        base::quote(state_->handle->name));
    if (most == 1 || window.duration() == detail::Clock::duration::zero()) break;
    try {
      for (const detail::Countdown for_more(window); batch.size() < most && !for_more.is_over();)
        receive_into(batch, most - batch.size(), for_more.left());
    } catch (const Error& failure) {
      // The next receive reports it.
      if (failure.code() == ErrorCode::interrupted) throw;
    }
    std::erase_if(batch, [](const Request& request) { return request.cancelled(); });
  }
  return batch;
}

std::optional<Request> Server::next() try { return recv(); } catch (const Error& failure) {
  if (failure.code() != ErrorCode::closed) throw;
  return std::nullopt;
}

void Server::put_back(const std::vector<Request>& requests) {
  std::vector<detail::OutgoingValue> values;
  values.reserve(requests.size());
  for (const Request& request : requests)
    values.emplace_back(*state_->bus, request.value(), SendOptions(), request.state_->envelope.with_text());
  detail::give_back(*state_, std::move(values), [&](std::size_t index) REQUIRES(detail::connection_lock) {
    RequestState& request = *requests[index].state_;
    return request.server == state_ && !std::exchange(request.is_over, true) &&
           request.requests().remove(request.envelope.call);
  });
}

std::size_t Server::depth() { return detail::depth_of(*state_); }

void Server::close(std::string_view why) {
  const detail::Lock lock(state_->bus->link.mutex());
  if (!why.empty())
    state_->bus->connection->requests().end_all_of(*state_->handle, AnswerKind::remote_error, why);
  detail::close_handle(*state_, Handle::Ending::clean);
}

void Server::abort() {
  const detail::Lock lock(state_->bus->link.mutex());
  detail::close_handle(*state_, Handle::Ending::abrupt);
}

}  // namespace tensorbus
