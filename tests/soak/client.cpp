#include "tests/soak/client.h"

#include <csignal>
#include <deque>
#include <iostream>
#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "tests/soak/board.h"

namespace tensorbus::soak {
namespace {

using namespace std::chrono_literals;

void require(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

void report(Board& board, const std::exception& fault) {
  std::cerr << "client " << getpid() << ": " << fault.what() << '\n';
  ++board.faults;
}

class Client {
 public:
  Client(Board& board, std::size_t slot, std::uint32_t seed) : board_(board), slot_(slot), random_(seed) {}

  void step() {
    try {
      board_.resting == 0 ? act() : wind_down();
    } catch (const Error& failure) {
      // A stopped client may be what another waits for.
      if (failure.code() != ErrorCode::timeout) throw;
    }
    board_.open_calls.at(slot_) = std::ssize(calls_);
    ++board_.steps.at(slot_);
    std::this_thread::sleep_for(1us * (random_() % 20'000));
  }

 private:
  Value make(std::int64_t first) {
    return make_whole(bus_, first, std::int64_t{2} << (random_() % (random_() % 64 == 0 ? 19 : 12)));
  }

  // New, or one that has been held for a while, perhaps across a crash.
  Value any() {
    return held_.empty() || random_() % 2 == 0 ? make(static_cast<std::int64_t>(random_()))
                                               : held_[random_() % held_.size()];
  }

  void hold(const std::optional<Value>& value) {
    if (!value) return;
    check_whole(held_.emplace_back(*value));
    if (held_.size() <= 8) return;
    check_whole(held_.front());
    held_.pop_front();
  }

  void act() {
    const SendOptions uncopied{.timeout = no_wait, .copy = Copy::never};
    switch (random_() % 16) {
      case 0: {
        const std::int64_t first = board_.last_put.at(slot_) + 1;
        bus_.put(std::to_string(slot_), make(first), {.readonly = random_() % 4 == 0});
        board_.last_put.at(slot_) = first;
        return;
      }
      case 1: {
        const std::size_t other = random_() % client_count;
        const std::int64_t least = board_.last_put.at(other);
        if (least > 0) hold(bus_.get(std::to_string(other)));
        return require(least == 0 || check_whole(held_.back()) >= least, "a name has gone back");
      }
      case 2:
        return hold(bus_.get_or_create("made", [&] { return any(); },
                                       {.tag = std::to_string(random_() % 2), .timeout = 50ms}));
      case 3:
        return jobs_.send(any(), uncopied);
      case 4:
        return hold(jobs_.try_recv());
      case 5:
        bus_.publish("news", any(), uncopied);
        return hold(news_.try_recv());
      case 6:
        return hold(bus_.redeem(bus_.ticket(any(), {.linger = no_wait})));
      case 7:
        return materialize();
      case 8:
        return keep_order();
      case 9:
        return add_to_ledger();
      case 10:
        return keep_tickets();
      case 11:
        return call();
      case 12:
      case 13:
        return serve();
      case 14:
        return work_on_a_task();
      default:
        if (random_() % 8 == 0) fork_a_checker();
    }
  }

  // Requests, calls and leases are each kept for some steps, so that kills find them in hand.
  void call() {
    collect_answers();
    if (!calls_.empty() && random_() % 8 == 0) calls_.pop_back();
    if (calls_.size() >= 4) return;
    const auto first = static_cast<std::int64_t>(random_());
    Call sent = service_.prepare(no_wait);
    sent.send(make(first), {.timeout = no_wait});
    calls_.emplace_back(sent, first);
  }

  // Each part of an answer counts from one more than the last.
  void collect_answers() {
    calls_.remove_if([this](std::pair<Call, std::int64_t>& open) {
      try {
        while (const std::optional<Call::Answer> answer = open.first.next(no_wait)) {
          require(check_whole(answer->value.value()) == ++open.second,
                  "an answer is another call's, or out of turn");
          if (answer->is_last) return ++board_.answers > 0;
        }
        return false;
      } catch (const Error& failure) {
        if (failure.code() != ErrorCode::worker_lost) throw;
        return ++board_.lost_workers > 0;
      }
    });
  }

  void serve() {
    if (std::optional<Request> request = std::exchange(request_, std::nullopt)) {
      std::int64_t first = check_whole(request->value());
      while (random_() % 3 == 0) request->send(make(++first));
      request->reply(make(++first));
    }
    request_ = server_.recv(no_wait);
  }

  void work_on_a_task() {
    if (std::optional<Lease> task = std::exchange(task_, std::nullopt); task && random_() % 8 != 0) {
      const auto number = static_cast<std::size_t>(check_whole(task->value()));
      require(++board_.tasks_done.at(number) <= task->attempt(), "a task that was done has come back");
      task->done();
    }
    task_ = tasks_.lease(no_wait, UINT32_MAX);
  }

  void wind_down() {
    collect_answers();
    random_() % 2 == 0 ? serve() : work_on_a_task();
  }

  void materialize() {
    const Tensor plan = bus_.empty({64}, DType::int64, Device::meta());
    *bus_.materialize(plan).tensor().data<std::int64_t>() = 7;
    require(*bus_.materialize(plan).tensor().data<std::int64_t>() == 7, "a binding has changed");
  }

  // A subscription goes with its process, so this leaves nothing behind.
  void keep_order() {
    bus_.publish(own_topic_, ++last_sent_);
    if (random_() % 3 != 0) return;
    while (const std::optional<Value> number = own_.try_recv())
      require(number->integer() == ++last_received_, "a published value is out of turn");
    require(last_received_ == last_sent_, "a published value is lost");
  }

  void add_to_ledger() {
    const std::int64_t number = board_.last_sent.at(slot_) + 1;
    ledger_.send(List{static_cast<std::int64_t>(slot_), make(number)}, no_wait);
    board_.last_sent.at(slot_) = number;
  }

  // Each is redeemed some steps later, and so perhaps by another broker.
  void keep_tickets() {
    const auto first = static_cast<std::int64_t>(random_());
    tickets_.emplace_back(bus_.ticket(make(first), {.linger = no_wait}), first);
    if (tickets_.size() <= 2) return;
    const auto [ticket, expected] = tickets_.front();
    tickets_.pop_front();
    require(check_whole(bus_.redeem(ticket)) == expected, "a ticket has another value");
    require(!bus_.cancel(ticket), "a ticket has come back");
  }

  void fork_a_checker() {
    const std::chrono::microseconds pause(random_() % 100'000);
    if (fork() != 0) return;
    try {
      std::this_thread::sleep_for(pause);
      for (const Value& value : held_) check_whole(value);
      if (!held_.empty()) bus_.publish("news", held_.back(), {.copy = Copy::never});
    } catch (const std::exception& fault) {
      report(board_, fault);
    }
    _exit(EXIT_SUCCESS);
  }

  Board& board_;
  std::size_t slot_;
  std::mt19937 random_;
  Bus bus_ = connect();
  Channel jobs_ = bus_.channel("jobs", 16);
  Channel ledger_ = bus_.channel("ledger");
  Subscription news_ = bus_.subscribe("news", {.overflow = Overflow::drop_oldest});
  std::string own_topic_ = "own " + std::to_string(getpid());
  Subscription own_ = bus_.subscribe(own_topic_, {.capacity = 1000, .overflow = Overflow::drop_oldest});
  std::int64_t last_sent_ = 0;
  std::int64_t last_received_ = 0;
  std::deque<std::pair<std::string, std::int64_t>> tickets_;
  std::deque<Value> held_;
  Service service_ = bus_.service("next");
  Server server_ = bus_.serve("next");
  Channel tasks_ = bus_.channel("tasks");
  std::list<std::pair<Call, std::int64_t>> calls_;  // With what the last part counted from.
  std::optional<Request> request_;
  std::optional<Lease> task_;
};

}  // namespace

Value make_whole(Bus& bus, std::int64_t first, std::int64_t count) {
  const Tensor whole = bus.empty({count}, DType::int64);
  std::iota(whole.data<std::int64_t>(), whole.data<std::int64_t>() + count, first);
  return Dict{{"first", first}, {"whole", whole}, {"tail", whole.slice(0, 1, count)}};
}

std::int64_t check_whole(const Value& value) {
  const Tensor& whole = value.at("whole").tensor();
  const std::int64_t first = value.at("first").integer();
  const auto* data = whole.data<const std::int64_t>();
  require(value.at("tail").tensor().storage() == whole.storage() &&
              value.at("tail").tensor().data<const std::int64_t>() == data + 1,
          "views no longer alias");
  for (std::int64_t index = 0, count = whole.numel(); index < count; ++index)
    require(data[index] == first + index, "a byte is wrong");
  return first;
}

void run_client(testing::Link& tormentor) {
  std::ignore = std::signal(SIGCHLD, SIG_IGN);
  Board& board = Board::at(tormentor.hear());
  const auto slot = static_cast<std::size_t>(tormentor.hear_number());
  try {
    const auto seed = static_cast<std::uint32_t>(tormentor.hear_number());
    for (Client client(board, slot, seed);;) client.step();
  } catch (const std::exception& fault) {
    report(board, fault);
  }
}

}  // namespace tensorbus::soak
