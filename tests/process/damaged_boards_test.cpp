// A process writes at random to a board and to its own lane, while it and another use that channel and a
// second.
#include <sys/mman.h>

#include <random>

#include "proto/board.h"
#include "proto/bundle.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

// Most changes are to slots in use, and leave them plausible.
void damage(proto::Board& board, std::span<std::uint8_t> lane, std::mt19937& random) {
  const auto byte = [&](unsigned below) { return static_cast<std::uint8_t>(random() % below); };
  for (int changes = 1 + byte(4); changes > 0; --changes) {
    std::atomic<proto::Slot>& word = board.slot(byte(40));
    proto::Slot slot = word;
    const std::array<std::function<void()>, 8> ways{
        [&] { slot.state = byte(8); },
        [&] { slot.state = byte(8); },
        [&] { slot.sender = byte(3); },
        [&] { slot.line = static_cast<std::uint16_t>(byte(2) == 0 ? byte(40) : random()); },
        [&] { slot.lap = static_cast<std::uint32_t>(byte(2) == 0 ? byte(3) : random()); },
        [&] {
          if (byte(4) == 0)
            std::ranges::fill(board.slots, slot = {UINT32_MAX, UINT16_MAX, UINT8_MAX, UINT8_MAX});
        },
        [&] { lane[random() % 1024] = byte(256); },
        [&] {
          std::ranges::generate(
              std::span(reinterpret_cast<std::uint8_t*>(&board), byte(8) == 0 ? sizeof board : 200),
              [&] { return byte(256); });
        }};
    ways.at(random() % ways.size())();
    word = slot;
  }
}

// A second mapping of this process's one writable file of that name, or null. A recall may unmap the first at
// any moment.
std::shared_ptr<void> map_again(std::string_view name, std::size_t bytes) {
  const auto found = mappings_of(getpid(), name, true);
  void* const address = found.size() == 1 ? mremap(found[0].data(), 0, bytes, MREMAP_MAYMOVE) : MAP_FAILED;
  if (address == MAP_FAILED) return nullptr;
  return {address, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

bool damage_own_board(std::mt19937& random) {
  const std::shared_ptr<void> board = map_again("board", sizeof(proto::Board));
  const std::shared_ptr<void> lane = map_again("lane", proto::lane_bytes);
  if (!board || !lane) return false;
  damage(*static_cast<proto::Board*>(board.get()),
         {static_cast<std::uint8_t*>(lane.get()), proto::lane_bytes}, random);
  return true;
}

// Whatever comes of it, the connection must stay.
void use_damaged(const std::function<void()>& call) try { call(); } catch (const Error& failure) {
  EXPECT_NE(failure.code(), ErrorCode::broker_lost) << failure.what();
}

void damage_boards(Link& parent) {
  Bus bus = connect();
  std::mt19937 random(1);
  while (true) {
    Channel channel = bus.channel(parent.hear());
    for (int sent = 0; sent < 4; ++sent, channel.recv(patience)) channel.send(counting(bus, 64));
    parent.say();
    parent.hear();
    for (int sent = 0; sent < 8; ++sent) channel.send(counting(bus, 64));
    const std::vector<Value> taken = channel.recv_many(6, patience);
    parent.say(damage_own_board(random) ? 1 : 0);
    parent.hear();
    use_damaged([&] { channel.send(taken, no_wait); });
    use_damaged([&] { channel.recv_many(4, no_wait); });
    channel.close();
    bus.stats();
    parent.say();
  }
}

class DamagedBoards : public BusTest {
 protected:
  DamagedBoards() : BusTest({.lanes = "always"}) {}
};

TEST_F(DamagedBoards, HarmNeitherTheBrokerNorAnotherChannel) {
  constexpr int rounds = 400;
  const Child vandal = Child::spawn(damage_boards);
  Channel sound = bus.channel("sound");
  std::int64_t damaged = 0;
  for (int round = 0; round < rounds; ++round) {
    const std::string name = std::to_string(round);
    vandal.say(name);
    vandal.hear();
    Channel channel = bus.channel(name);
    for (int sent = 0; sent < 4; ++sent, channel.recv(patience)) channel.send(counting(bus, 64));
    for (int sent = 0; sent < 8; ++sent) channel.send(counting(bus, 64));
    std::vector<Value> taken = channel.recv_many(2, patience);
    sound.send(counting(bus, 64, round));
    vandal.say();
    damaged += vandal.hear_number();
    use_damaged([&] { taken.push_back(channel.recv(no_wait)); });
    use_damaged([&] { channel.send(counting(bus, 64), no_wait); });
    use_damaged([&] { bus.put("taken", taken); });
    use_damaged([&] { bus.channel("passed on").send(taken, no_wait); });
    if (round % 50 == 0) {
      EXPECT_EQ(Child::fork([&](Link& /*parent*/) { bus.stats(); }).wait(), 0);
      broker.crash();
    }
    taken.clear();
    sound.send(counting(bus, 64, -round));
    vandal.say();
    vandal.hear();
    scribble(bus, 64);
    ASSERT_TRUE(counts_from(sound.recv(no_wait).tensor(), round));
    ASSERT_TRUE(counts_from(sound.recv(no_wait).tensor(), -round));
    bus.delete_channel(name);
  }
  EXPECT_GT(damaged, rounds / 2);
  EXPECT_THAT(broker.log(),
              AllOf(HasSubstr("overwritten the shared memory"), Not(HasSubstr("ended the connection"))));
}

// The entry has a new id for bytes of its receiver's own, which are in use.
TEST_F(DamagedBoards, AFalseEntryCannotHaveItsReceiverFreeItsOwnMemory) {
  Channel jobs = bus.channel("jobs");
  const Tensor first_in_segment = counting(bus, 64);
  bus.put("second", counting(bus, 64));
  const Child forger = Child::spawn([](Link& parent) {
    Bus own = connect();
    Channel channel = own.channel("jobs");
    const Value second = own.get("second");
    for (; parent.hear() == "send"; parent.say()) channel.send(second);
    auto& lane = *reinterpret_cast<proto::Lane*>(mappings_of(getpid(), "lane", true).at(0).data());
    auto& board = *reinterpret_cast<proto::Board*>(mappings_of(getpid(), "board").at(0).data());
    const auto* const ready =
        std::ranges::find_if(board.slots, [](proto::Slot slot) { return slot.state == proto::Slot::ready; });
    const auto number = static_cast<std::uint64_t>(ready - board.slots.begin());
    proto::LaneEntry entry;
    EXPECT_TRUE(lane.read(ready->load().line, number, entry));
    const proto::StorageSpec real = proto::read_storages(entry.storages).at(0);
    const wire::Bundle forged = bundle_of({{1, 1}, StorageKind::cpu, 64, real.segment, 0}, {16}, {1});
    lane.write(ready->load().line, number, {forged.storages(), forged.nodes()});
    parent.say_and_hang();
  });
  const auto ask_forger = [&](std::string_view step) {
    forger.say(step);
    forger.hear();
  };
  for (int sent = 0; sent < 4; ++sent, jobs.recv(patience)) ask_forger("send");
  broker.stop();
  ask_forger("send");
  ask_forger("forge");
  Value forged = jobs.recv(patience);
  broker.resume();
  ASSERT_EQ(forged.tensor().data<const void>(), first_in_segment.data<const void>());
  EXPECT_FAILS(bus.put("passed on", forged), unavailable, "overwritten");
  EXPECT_EQ(Child::fork([&](Link& /*parent*/) { bus.stats(); }).wait(), 0);
  forged = {};
  scribble(bus, 64);
  EXPECT_TRUE(counts_from(first_in_segment));
}

TEST_F(DamagedBoards, AClientThatNeverReadsCannotKeepMoreThanTheLanesShareOfDescriptors) {
  RawClient hoarder(broker.socket());
  hoarder.open_channel("jobs");
  wire::Request request;
  request.set_open_lane(1);
  for (int lane = 0; lane < 1500; ++lane) {
    const auto file = std::make_shared<base::Fd>(proto::create_lane_file());
    proto::seal_lane_file(*file);
    ASSERT_TRUE(hoarder.try_post(request, file));
    bus.stats();
  }
  await_rest(broker.pid());
  EXPECT_LT(open_descriptors(broker.pid()), 1100);
}

}  // namespace
}  // namespace tensorbus::testing
