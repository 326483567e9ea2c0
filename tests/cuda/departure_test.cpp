// The kernel closes a dying process's socket before the driver lets go of its memory. That gap is too short
// to aim at, so these holders make a long one: they close their sockets with an exec, and live on.
#include <sys/socket.h>

#include "tests/cuda/fixture.h"

namespace tensorbus::testing {
namespace {

enum class Held : std::uint8_t { owned, borrowed, pinned };
constexpr std::array held_names{"Owned", "Borrowed", "Pinned"};

// As the docs give it.
constexpr auto longest_wait = 3s;

bool kernel_tells_when_a_peer_ends() {
  constexpr int peer_pidfd = 77;
  int process = -1;
  socklen_t size = sizeof process;
  const proto::Fd unconnected(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return getsockopt(unconnected.get(), SOL_SOCKET, peer_pidfd, &process, &size) == 0 || errno != ENOPROTOOPT;
}

class Departure : public CudaTest, public ::testing::WithParamInterface<Held> {
 protected:
  static void hold_and_exec(Link& parent) {
    Bus own = connect();
    const Tensor held = own.channel("jobs").recv().tensor();
    EXPECT_TRUE(held.storage().kind() == StorageKind::cuda || held.storage().pin(gpu0));
    const Tensor plain = own.channel("jobs").recv().tensor();
    // The sender's hold goes in the background, and must not be taken for this one.
    EXPECT_TRUE(eventually([&] { return own.holders({held.storage()})[0].empty(); }));
    parent.say();
    parent.hear();
    execlp("sleep", "sleep", "infinity", nullptr);
  }

  // The holder has two storages that this process has made. No GPU can touch the second.
  void SetUp() override {
    const Sort sort = GetParam() == Held::owned ? Sort::owned : Sort::borrowed;
    bus.channel("jobs").send(GetParam() == Held::pinned ? counting(bus, mib) : make(bus, sort, 2 * mib, 1));
    bus.channel("jobs").send(bus.empty({64}, DType::uint8, Device::meta()));
    holder.hear();
    before_hang_up = std::chrono::steady_clock::now();
    holder.say();
    ASSERT_TRUE(eventually([&] { return bus.stats().clients == 1 && bus.stats().storages <= 1; }));
  }

  [[nodiscard]] bool has_waited_in_full() const {
    return std::chrono::steady_clock::now() - before_hang_up >= longest_wait;
  }

  Child holder = Child::spawn(hold_and_exec);
  std::chrono::steady_clock::time_point before_hang_up;
};

TEST_P(Departure, WhatAGpuCanTouchIsKeptUntilItsHoldersProcessHasEnded) {
  EXPECT_TRUE(bus.stats().storages == 1 || has_waited_in_full());
  holder.kill();
  EXPECT_TRUE(kernel_tells_when_a_peer_ends() ? bus.stats().storages == 0 : storages_become(0));
}

TEST_P(Departure, AProcessThatLivesOnKeepsItForAWhileThatNoUpgradeShortens) {
  broker.upgrade();
  ASSERT_TRUE(storages_become(0));
  EXPECT_TRUE(has_waited_in_full());
}

TEST_P(Departure, AProcessThatLivesOnDoesNotKeepItForGood) {
  ASSERT_TRUE(storages_become(0));
  EXPECT_TRUE(has_waited_in_full());
}

INSTANTIATE_TEST_SUITE_P(Cuda, Departure, ::testing::Values(Held::owned, Held::borrowed, Held::pinned),
                         [](const auto& test) { return held_names.at(test.index); });

}  // namespace
}  // namespace tensorbus::testing
