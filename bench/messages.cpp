// Round trips and streams, against 128 bytes that pass through a relay process and back.
#include <sys/prctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>

#include "base/errors.h"
#include "base/text.h"
#include "bench/iceoryx.h"
#include "bench/measure.h"
#include "tests/support/broker.h"

namespace tensorbus::bench {
namespace {

using testing::Child;
using testing::Link;

constexpr int rounds = 60;
constexpr int round_trips_in_a_turn = 300;
constexpr std::int64_t messages_in_a_sample = 1024;
constexpr int stream_samples_in_a_turn = 8;

// Blocking reads and writes, and nothing else: the least that any broker could cost.
class BareRelay {
 public:
  BareRelay()
      : near_(make_pair()),
        far_(make_pair()),
        relay_(serve([this] {
          pass(near_[1], far_[0]);
          pass(far_[0], near_[1]);
        })),
        echo_(serve([this] { pass(far_[1], far_[1]); })) {}

  void round_trip() {
    put(near_[0]);
    take(near_[0]);
  }

 private:
  using Pair = std::array<base::Fd, 2>;

  static Pair make_pair() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      throw base::system_failure("pair");
    return {base::Fd(ends[0]), base::Fd(ends[1])};
  }

  static Child serve(const std::function<void()>& step) {
    return Child::fork([&](Link& /*parent*/) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      while (true) step();
    });
  }

  void put(const base::Fd& to) {
    if (write(to.get(), message_.data(), message_.size()) != std::ssize(message_))
      throw base::system_failure("write");
  }

  void take(const base::Fd& from) {
    if (read(from.get(), message_.data(), message_.size()) != std::ssize(message_))
      throw base::system_failure("read");
  }

  void pass(const base::Fd& from, const base::Fd& to) {
    take(from);
    put(to);
  }

  std::array<char, 128> message_{};
  Pair near_;
  Pair far_;
  Child relay_;
  Child echo_;
};

void produce(Link& parent) {
  Bus bus = connect();
  Channel stream = bus.channel(parent.hear());
  while (true) {
    for (std::int64_t left = parent.hear_number(); left > 0; --left) {
      const Tensor tensor = bus.empty({512}, DType::int64);
      *tensor.data<std::int64_t>() = left;
      stream.send(tensor);
    }
  }
}

// A sample is the time for one message, over a run of them.
class Stream {
 public:
  Stream(Bus& bus, std::size_t capacity)
      : channel_(bus.channel(std::to_string(capacity), capacity)), producer_(Child::spawn(produce)) {
    producer_.say(std::to_string(capacity));
  }

  Samples take_turn() {
    Samples samples;
    while (samples.size() < stream_samples_in_a_turn) {
      samples.push_back(time_of([this] { consume(); }) / messages_in_a_sample);
    }
    return samples;
  }

 private:
  void consume() {
    producer_.say(messages_in_a_sample);
    for (std::int64_t expected = messages_in_a_sample; expected > 0;) {
      for (const Value& value : channel_.recv_many(channel_.capacity())) {
        if (*value.tensor().data<std::int64_t>() != expected--)
          throw std::runtime_error("a message is wrong");
      }
    }
  }

  Channel channel_;
  Child producer_;
};

}  // namespace

void echo(Link& /*parent*/) {
  Bus bus = connect();
  Channel pong = bus.channel("pong");
  for (const Value& value : bus.channel("ping")) pong.send(value);
}

void round_trips_and_streams() {
  BareRelay bare;
  const Iceoryx iceoryx;
  const testing::Broker broker;
  broker.make_current();
  const Child partner = Child::spawn(echo);
  Bus bus = broker.connect();
  Channel ping = bus.channel("ping");
  Channel pong = bus.channel("pong");

  Contender relay{"128 bytes through a relay process and back",
                  repeat(round_trips_in_a_turn, [&] { bare.round_trip(); })};
  std::deque<Contender> sizes;
  for (const std::int64_t bytes : {4 << 10, 1 << 20, 64 << 20, 1 << 30}) {
    sizes.push_back(
        {"Round trip through two channels, " + base::describe_bytes(static_cast<std::uint64_t>(bytes)),
         repeat(round_trips_in_a_turn, [&, value = Value(bus.empty({bytes}, DType::uint8))] {
           ping.send(value);
           pong.recv();
         })});
  }
  std::deque<Contender> peers;
  if (iceoryx.obstacle().empty()) {
    peers.push_back(
        {"iceoryx round trip, blocking", [&] { return iceoryx.take_turn(false, round_trips_in_a_turn); }});
    peers.push_back(
        {"iceoryx round trip, polling", [&] { return iceoryx.take_turn(true, round_trips_in_a_turn); }});
  }
  Stream shallow(bus, 64);
  Stream deep(bus, 1024);
  std::deque<Contender> streams{
      {"Stream of new 4 KiB tensors, each, capacity 64", [&] { return shallow.take_turn(); }},
      {"Stream of new 4 KiB tensors, each, capacity 1024", [&] { return deep.take_turn(); }}};

  std::vector<Contender*> all{&relay};
  for (auto* group : {&sizes, &peers, &streams}) {
    for (Contender& contender : *group) all.push_back(&contender);
  }
  interleave(all, rounds);

  print_baseline(relay);
  for (const Contender& size : sizes) print_row(size, relay, 2);
  const auto [fastest, slowest] = std::ranges::minmax_element(sizes, {}, &Contender::median);
  const double spread = ratio(slowest->median(), fastest->median()) - 1;
  print_figure("Slowest of those sizes over the fastest", fmt::format("+{:.0f}%", 100 * spread), "≤ 20%",
               spread <= 0.2);
  for (const Contender& peer : peers) print_row(peer, relay);
  if (peers.empty()) print_figure("iceoryx did not run: " + iceoryx.obstacle(), "", "", false);
  for (const Contender& stream : streams) print_row(stream, relay, 0.2);
}

}  // namespace tensorbus::bench
