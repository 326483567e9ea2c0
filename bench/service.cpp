// What other clients cost one that makes round trips, and how long a restart takes.
#include <array>
#include <atomic>
#include <deque>

#include <fmt/format.h>

#include "base/system_limits.h"
#include "bench/measure.h"
#include "tests/support/broker.h"
#include "tests/support/child.h"
#include "tests/support/raw_client.h"

namespace tensorbus::bench {
namespace {

using namespace std::chrono_literals;
using testing::Child;
using testing::Link;

// As fast as the library lets it, to a subscriber that never reads.
void flood_with_values(Link& parent) {
  Bus bus = connect();
  [[maybe_unused]] const Subscription unread = bus.subscribe("flood", {.overflow = Overflow::drop_oldest});
  const Tensor tensor = bus.empty({4096}, DType::uint8);
  parent.say();
  while (true) bus.publish("flood", tensor);
}

// With no credit to hold it back, it keeps its socket full.
void flood_with_frames(Link& parent) {
  const testing::RawClient raw(connect().socket_path());
  proto::FrameWriter frames;
  wire::Request request;
  request.set_cancel(1);
  while (frames.backlog() < 64 << 10) frames.append(request);
  parent.say();
  while (true) raw.send_bytes(frames.unwritten());
}

// What the scheduler alone does to the others.
void spin(Link& parent) {
  parent.say();
  for (std::atomic<std::uint64_t> turns;;) ++turns;
}

// It is stopped with replies of 1 MiB on their way.
void ask_and_never_read(Link& parent) {
  connect().put("large", Bytes(1 << 20));
  testing::RawClient raw(connect().socket_path());
  wire::Request request;
  request.mutable_get()->set_name("large");
  for (int call = 0; call < 100; ++call) raw.try_post(request);
  parent.say_and_hang();
}

// A broker of its own, with a partner that echoes.
class Pair {
 public:
  explicit Pair(bool has_lanes)
      : round_trips_(has_lanes ? 3000 : 300),
        broker_({.lanes = has_lanes ? "as by default" : "never"}),
        partner_((broker_.make_current(), Child::spawn(echo))) {}

  [[nodiscard]] std::filesystem::path socket() const { return broker_.socket(); }

  Samples take_turn() {
    return repeat(round_trips_, [this] {
      ping_.send(value_);
      pong_.recv();
    })();
  }

  // The other client is stopped between turns, so that it slows no other row.
  Contender beside(std::string name, Child::Body body, bool runs) {
    broker_.make_current();
    const Child& other = other_.emplace(Child::spawn(body));
    other.hear();
    other.stop();
    return {std::move(name), [this, runs, &other] {
              if (runs) other.resume();
              Samples samples = take_turn();
              other.stop();
              bus_.stats();
              return samples;
            }};
  }

 private:
  int round_trips_;
  testing::Broker broker_;
  Child partner_;
  Bus bus_ = broker_.connect();
  Channel ping_ = bus_.channel("ping");
  Channel pong_ = bus_.channel("pong");
  Value value_ = bus_.empty({4096}, DType::uint8);
  std::optional<Child> other_;
};

// The name "0" must be there.
void time_restarts(testing::Broker& broker, Bus& bus, std::string_view contents) {
  for (const bool crashes : {true, false}) {
    Contender restart{"", repeat(1, [&] {
                        crashes ? broker.crash() : broker.upgrade();
                        bus.get("0");
                      })};
    interleave({&restart}, 9);
    print_figure(fmt::format("From {} to a get, with {}", crashes ? "SIGKILL" : "SIGHUP", contents),
                 fmt::format("{} ms", restart.median() / 1ms), "< 1 s", restart.median() < 1s);
  }
}

void compare_neighbours(bool has_lanes) {
  std::deque<Pair> pairs;
  while (pairs.size() < 6) pairs.emplace_back(has_lanes);
  std::deque<testing::RawClient> crowd;
  while (crowd.size() < 1000) crowd.emplace_back(pairs[1].socket()).open_channel("crowd");

  Contender alone{
      fmt::format("Round trip {}, with no other client", has_lanes ? "on lanes" : "through the broker"),
      [&] { return pairs[0].take_turn(); }};
  Contender crowded{"With 1,000 more connected", [&] { return pairs[1].take_turn(); }};
  std::array others{
      pairs[2].beside("With one that publishes as fast as it can", flood_with_values, true),
      pairs[3].beside("With one that keeps its socket full of requests", flood_with_frames, true),
      pairs[4].beside("With one that is stopped, with replies unread", ask_and_never_read, false)};
  Contender busy = pairs[5].beside("With a process that only spins, and is no client", spin, true);
  interleave({&alone, &crowded, &busy, &others.at(0), &others.at(1), &others.at(2)}, 60);
  print_baseline(alone);
  print_row(crowded, alone);
  print_row(busy, alone);
  for (const Contender& other : others) print_row(other, alone);
  double worst = 0;
  for (const Contender& other : others)
    worst = std::max(worst, ratio(other.percentile(0.99), alone.percentile(0.99)));
  print_figure("The worst of those three at p99", fmt::format("{:.2f}", worst), "≤ 3", worst <= 3);
}

}  // namespace

void neighbours() {
  base::raise_descriptor_limit();
  compare_neighbours(true);
  compare_neighbours(false);
}

void restarts() {
  constexpr std::size_t names = 10'000;
  const std::vector<float> numbers(1024);
  for (const bool readonly : {false, true}) {
    testing::Broker broker;
    Bus bus = broker.connect();
    for (std::size_t name = 0; name < names; ++name)
      bus.put(std::to_string(name), wrap(numbers.data(), {1024}, DType::float32), {.readonly = readonly});
    time_restarts(broker, bus, readonly ? "10,000 readonly names" : "10,000 writable names");
    if (bus.stats().names != names) throw std::runtime_error("a name is lost");
  }

  constexpr std::int64_t values = 100'000;
  testing::Broker broker;
  Bus bus = broker.connect();
  bus.put("0", 0);
  Channel queue = bus.channel("queue", values);
  for (std::int64_t number = 0; number < values; ++number)
    queue.send(List{number, bus.empty({64}, DType::float32)});
  time_restarts(broker, bus, "100,000 queued tensors");
  for (std::int64_t number = 0; number < values; ++number) {
    if (queue.recv().at(0).integer() != number) throw std::runtime_error("a value is lost");
  }
}

}  // namespace tensorbus::bench
