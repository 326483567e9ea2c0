#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

namespace tensorbus {

namespace detail {
struct HandleOwner;
struct RequestState;
struct ServiceState;
struct CallState;

// Over what a source's next() gives, until that is nothing.
template <typename Source, typename Item>
class NextIterator {
 public:
  using value_type = Item;
  using difference_type = std::ptrdiff_t;

  explicit NextIterator(Source& source) : source_(&source), current_(source.next()) {}

  Item& operator*() const { return *current_; }  // NOLINT(bugprone-unchecked-optional-access)
  NextIterator& operator++() {
    current_.reset();  // It is not to be kept during the wait.
    current_ = source_->next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const { return !current_; }

 private:
  Source* source_;
  mutable std::optional<Item> current_;
};
}  // namespace detail

/// One call, as its worker has it. Copies are one request. If the last goes unanswered, the caller gets
/// remote_error. Thread-safe. In a forked child it counts as cancelled.
///
/// No answer waits for the caller. Each returns false, and does nothing, if the request is cancelled. Each
/// throws invalid_argument if it has been answered.
class TENSORBUS_API Request {
 public:
  [[nodiscard]] const Value& value() const;
  /// Nobody waits for an answer any more.
  [[nodiscard]] bool cancelled() const;

  bool reply(const Value& answer, Copy copy = Copy::if_needed, Stream stream = {});
  /// One part of a streamed answer.
  bool send(const Value& part, Copy copy = Copy::if_needed, Stream stream = {});
  /// Ends a stream. To Service::call() it is the answer None.
  bool reply();
  /// The caller gets remote_error, with this text.
  bool fail(std::string_view why);

 private:
  friend class Server;
  explicit Request(std::shared_ptr<detail::RequestState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::RequestState> state_;
};

/// One worker's end of a service. Copies are one handle, which closes with the last of them and of its
/// requests. Thread-safe. A forked child that goes on using it is one more worker.
///
/// Every call can throw broker_lost. A receive throws closed once this is closed or the service deleted.
class TENSORBUS_API Server {
 public:
  /// Throws timeout.
  Request recv(Timeout timeout = forever);
  /// Waits up to `timeout` for the first request, and then up to `window` for more. Throws timeout.
  std::vector<Request> recv_many(std::size_t most, Timeout timeout = forever, Timeout window = no_wait);
  /// Nothing once it is closed.
  std::optional<Request> next();
  /// Undoes a receive: the requests go back to the front of the queue, in this order.
  void put_back(const std::vector<Request>& requests);

  /// The requests that no worker has yet.
  std::size_t depth();
  /// Ends this handle and its waits. The callers of its unanswered requests get remote_error with this text.
  void close(std::string_view why = {});
  /// The same, but as if this process had died: they get worker_lost, or try again.
  void abort();

  detail::NextIterator<Server, Request> begin() { return detail::NextIterator<Server, Request>(*this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class Bus;
  explicit Server(std::shared_ptr<detail::HandleOwner> state) : state_(std::move(state)) {}
  // Adds to the batch, unless the wait ends first.
  void receive_into(std::vector<Request>& batch, std::size_t most, Timeout timeout);

  std::shared_ptr<detail::HandleOwner> state_;
};

/// One attempt of a call, for a caller that takes each step itself. It is cancelled with the last copy.
class TENSORBUS_API Call {
 public:
  struct Answer {
    std::optional<Value> value;  ///< Nothing if the worker has replied with none.
    bool is_last = true;
  };

  /// Once. It throws as Channel::send() does.
  void send(const Value& request, const SendOptions& options = {});
  /// Nothing if the time is up first, and the call then goes on. Throws remote_error or worker_lost.
  std::optional<Answer> next(Timeout timeout = forever);
  /// From now on no worker gets the request, and one that has it can tell.
  void cancel();

 private:
  friend class Service;
  explicit Call(std::shared_ptr<detail::CallState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::CallState> state_;
};

class AnswerStream;

/// A caller's end of a service. Copies are one handle. Thread-safe, and a forked child may go on using it.
///
/// A call ends in an answer, or in remote_error, worker_lost or timeout. Like any other, it can also throw
/// broker_lost, closed, and what sending its value can.
class TENSORBUS_API Service {
 public:
  Value call(const Value& request, const CallOptions& options = {});
  /// Sends the request. The timeout is for each part, and there is no retry after the first.
  AnswerStream stream(const Value& request, const CallOptions& options = {});
  /// Whether prepare() would return at once, as far as this process knows. It never waits.
  bool has_room();
  /// Waits until the service has room, behind this handle's earlier calls. Throws timeout.
  Call prepare(Timeout timeout = forever);

  /// The requests that no worker has yet.
  std::size_t depth();
  /// Ends this handle and its calls.
  void close();

 private:
  friend class Bus;
  friend class AnswerStream;
  explicit Service(std::shared_ptr<detail::ServiceState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::ServiceState> state_;
};

/// The parts of one answer. It is for one thread. The call is cancelled if this goes before its end.
class TENSORBUS_API AnswerStream {
 public:
  /// Nothing after the last part. It throws as Service::call() does, and has then ended.
  std::optional<Value> next();

  detail::NextIterator<AnswerStream, Value> begin() {
    return detail::NextIterator<AnswerStream, Value>(*this);
  }
  static std::default_sentinel_t end() { return {}; }

 private:
  friend class Service;
  AnswerStream(Service service, Value request, const CallOptions& options);
  void attempt();
  Call::Answer next_answer();

  Service service_;
  Value request_;  // For a retry.
  CallOptions options_;
  std::optional<Call> call_;
  std::optional<std::chrono::steady_clock::time_point> waiting_since_;
};

}  // namespace tensorbus
