// Round trips and streams, against iceoryx and a bare futex.
#include <algorithm>
#include <span>

#include "base/text.h"
#include "bench/round_trips.h"
#include "bench/streams.h"

namespace tensorbus::bench {
namespace {

constexpr int rounds = 40;

void against_peers(const Driver& iceoryx) {
  const Driver futex(drive_futex);
  const testing::Broker channels_broker;
  channels_broker.make_current();
  const Driver channels(drive_channels, channels_broker.pid());
  const testing::Broker broker;
  const Stream shallow(broker, 64);
  const Stream deep(broker, 1024);

  struct Row {
    Contender contender;
    std::optional<double> most{};
    bool is_baseline = false;
  };
  std::vector<Row> rows{
      {iceoryx.contender("iceoryx round trip, blocking", Way::blocking), {}, true},
      {channels.contender("Round trip, `recv`", Way::blocking), 0.25},
      {futex.contender("Bare futex round trip", Way::blocking)},
      {futex.contender("Bare futex round trip, paced", Way::paced), {}, true},
      {channels.contender("Round trip, `recv`, paced", Way::paced), 1.5},
      {iceoryx.contender("iceoryx round trip, paced", Way::paced)},
      {iceoryx.contender("iceoryx round trip, blocking, on one core", Way::on_one_core), {}, true},
      {channels.contender("Round trip, `recv`, on one core", Way::on_one_core), 1},
      {iceoryx.contender("iceoryx round trip, polling", Way::polling), {}, true},
      {channels.contender("Round trip, polling with `try_recv`", Way::polling), 1},
      {shallow.contender("Stream, a message, capacity 64"), 1},
      {deep.contender("Stream, a message, capacity 1024"), 1}};
  std::vector<Contender*> all(rows.size());
  std::ranges::transform(rows, all.begin(), [](Row& row) { return &row.contender; });
  interleave(all, rounds);
  const Contender* baseline = &rows.front().contender;
  for (const Row& row : rows) {
    if (row.is_baseline) baseline = &row.contender;
    row.is_baseline ? print_baseline(row.contender) : print_row(row.contender, *baseline, row.most);
  }
}

void many_to_many() {
  const testing::Broker broker;
  const testing::Broker without_lanes({.lanes = "never"});
  const Stream by_socket(without_lanes, 64, 4);
  const Stream by_lanes(broker, 64, 4);
  Contender baseline = by_socket.contender("4 senders to 4 receivers, a message, through the broker");
  Contender contender = by_lanes.contender("The same on lanes");
  interleave({&baseline, &contender}, rounds / 4);
  print_baseline(baseline);
  print_row(contender, baseline, 0.33);
}

void by_size() {
  const testing::Broker broker;
  broker.make_current();
  const testing::Child partner = testing::Child::spawn(echo);
  Bus bus = broker.connect();
  Channel ping = bus.channel("ping");
  Channel pong = bus.channel("pong");
  std::vector<Contender> sizes;
  for (const std::int64_t bytes : {4 << 10, 1 << 20, 64 << 20, 1 << 30}) {
    sizes.push_back(
        {"Round trip of one shared tensor, " + base::describe_bytes(static_cast<std::uint64_t>(bytes)),
         repeat(1000, [&, value = Value(bus.empty({bytes}, DType::uint8))] {
           ping.send(value);
           pong.recv();
         })});
  }
  std::vector<Contender*> all(sizes.size());
  std::ranges::transform(sizes, all.begin(), [](Contender& size) { return &size; });
  interleave(all, rounds);
  print_baseline(sizes.front());
  for (const Contender& size : std::span(sizes).subspan(1)) print_row(size, sizes.front(), 1.2);
}

}  // namespace

void echo(testing::Link& /*parent*/) {
  Bus bus = connect();
  Channel pong = bus.channel("pong");
  for (const Value& value : bus.channel("ping")) pong.send(value);
}

void round_trips_and_streams() {
  if (const Driver iceoryx(drive_iceoryx); iceoryx.obstacle().empty()) {
    against_peers(iceoryx);
  } else {
    print_figure("iceoryx did not run: " + iceoryx.obstacle(), "", "", false);
  }
  many_to_many();
  by_size();
}

}  // namespace tensorbus::bench
