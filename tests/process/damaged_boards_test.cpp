// A process writes at random to a board and to its own lane, while it and another use that channel and a
// second.
#include <random>

#include "proto/board.h"
#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

// Most changes are to slots in use, and leave them plausible.
void damage(proto::Board& board, std::span<std::uint8_t> lane, std::mt19937& random) {
  const auto byte = [&](unsigned below) { return static_cast<std::uint8_t>(random() % below); };
  for (int changes = 1 + byte(4); changes > 0; --changes) {
    std::atomic<proto::Slot>& word = board.slot(byte(40));
    proto::Slot slot = word;
    const std::array<std::function<void()>, 7> ways{
        [&] { slot.state = byte(8); },
        [&] { slot.state = byte(8); },
        [&] { slot.sender = byte(3); },
        [&] { slot.line = static_cast<std::uint16_t>(byte(2) == 0 ? byte(40) : random()); },
        [&] { slot.lap = static_cast<std::uint32_t>(byte(2) == 0 ? byte(3) : random()); },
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
    const auto boards = mappings_of(getpid(), "board");
    const auto lanes = mappings_of(getpid(), "lane", true);
    const bool has_board = boards.size() == 1 && lanes.size() == 1;
    if (has_board) damage(*reinterpret_cast<proto::Board*>(boards[0].data()), lanes[0], random);
    parent.say(has_board ? 1 : 0);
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
  Child vandal = Child::spawn(damage_boards);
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

}  // namespace
}  // namespace tensorbus::testing
