// The kernel closes a dying process's socket before the driver lets go of its memory. That gap is too short
// to aim at, so these holders make a long one: they close their sockets with an exec, and live on.
#include <sys/socket.h>

#include <algorithm>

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
  const base::Fd unconnected(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return getsockopt(unconnected.get(), SOL_SOCKET, peer_pidfd, &process, &size) == 0 || errno != ENOPROTOOPT;
}

// It gets two storages. No GPU can touch the second.
void hold_and_exec(Link& parent) {
  Bus own = connect();
  const Tensor held = own.channel("jobs").recv().tensor();
  EXPECT_TRUE(held.storage().kind() == StorageKind::cuda || held.storage().pin(gpu0));
  const Tensor plain = own.channel("jobs").recv().tensor();
  // The sender's hold goes in the background, and must not be taken for this one.
  EXPECT_TRUE(eventually([&] { return own.holders({held.storage()})[0].empty(); }));
  parent.say();
  parent.hear();
  // It ends with its link to the test, which a forked holder needs, having no parent to be killed with.
  dup2(parent.descriptor(), STDIN_FILENO);
  execlp("cat", "cat", nullptr);
}

class CudaGraceHold : public CudaTest {
 protected:
  CudaGraceHold() : CudaTest({.arguments = {"--device-quota=64MiB"}}) {}

  // A temporary of the caller's would live on until this returns, so the tensor is made here.
  void hand_over(const Child& holder, const std::function<Tensor()>& make_tensor) {
    bus.channel("jobs").send(make_tensor());
    bus.channel("jobs").send(bus.empty({64}, DType::uint8, Device::meta()));
    holder.hear();
  }

  void start_clock() { start_ = std::chrono::steady_clock::now(); }
  [[nodiscard]] bool has_waited_in_full() const {
    return std::chrono::steady_clock::now() - start_ >= longest_wait;
  }

  void hang_up(const Child& holder) {
    start_clock();
    holder.say();
    ASSERT_TRUE(eventually([&] { return bus.stats().clients == 1 && bus.stats().storages <= 1; }));
  }

  void expect_full_wait() {
    ASSERT_TRUE(storages_become(0));
    EXPECT_TRUE(has_waited_in_full());
  }

 private:
  std::chrono::steady_clock::time_point start_;
};

TEST_F(CudaGraceHold, AHolderThatLivesOnDoesNotKeepALoanForGoodThoughNobodyCalls) {
  const Child holder = Child::spawn(hold_and_exec);
  auto block = gpu_memory(2 * mib);
  const std::weak_ptr<void> owner = block;
  hand_over(holder, [&] { return bus.borrow(block.get(), {64}, DType::uint8, block); });
  block.reset();
  hang_up(holder);
  EXPECT_TRUE(eventually([&] { return owner.expired(); }));
  EXPECT_TRUE(has_waited_in_full());
}

TEST_F(CudaGraceHold, TheEndOfItsParentDoesNotCountForAForkedHolderEvenAfterAnUpgrade) {
  Child launcher = Child::spawn([](Link& parent) {
    const Bus inherited = connect();
    if (fork() == 0) hold_and_exec(parent);
  });
  ASSERT_EQ(launcher.wait(), 0);
  hand_over(launcher, [&] { return make(bus, Sort::borrowed, 2 * mib, 1); });
  broker.upgrade();
  hang_up(launcher);
  expect_full_wait();
}

TEST_F(CudaGraceHold, ACrashDuringTheWaitDoesNotEndIt) {
  const Child holder = Child::spawn(hold_and_exec);
  hand_over(holder, [&] { return make(bus, Sort::borrowed, 2 * mib, 1); });
  hang_up(holder);
  broker.crash();
  expect_full_wait();
}

TEST_F(CudaGraceHold, ItsMemoryIsListedAndAnAllocationThatNeedsItWaits) {
  const Child holder = Child::spawn(hold_and_exec);
  hand_over(holder, [&] { return make(bus, Sort::owned, 48 * mib, 1); });
  hang_up(holder);
  const auto is_listed = [&](const Holder& listed) {
    return listed.description.starts_with("pid " + std::to_string(holder.pid())) &&
           listed.description.ends_with(" (ending)") && listed.bytes == 48 * mib;
  };
  EXPECT_TRUE(std::ranges::any_of(gpu_stats().largest_holders, is_listed) || has_waited_in_full());
  EXPECT_TRUE(is_all(make(bus, Sort::owned, 62 * mib, 2), 2));
}

class GraceHold : public CudaGraceHold, public ::testing::WithParamInterface<Held> {
 protected:
  void SetUp() override {
    const Sort sort = GetParam() == Held::owned ? Sort::owned : Sort::borrowed;
    hand_over(holder,
              [&] { return GetParam() == Held::pinned ? counting(bus, mib) : make(bus, sort, 2 * mib, 1); });
    hang_up(holder);
  }

  Child holder = Child::spawn(hold_and_exec);
};

TEST_P(GraceHold, WhatAGpuCanTouchIsKeptUntilItsHoldersProcessHasEnded) {
  EXPECT_TRUE(bus.stats().storages == 1 || has_waited_in_full());
  holder.kill();
  EXPECT_TRUE(kernel_tells_when_a_peer_ends() ? bus.stats().storages == 0 : storages_become(0));
}

TEST_P(GraceHold, AnUpgradeDoesNotShortenTheWait) {
  broker.upgrade();
  expect_full_wait();
}

INSTANTIATE_TEST_SUITE_P(Cuda, GraceHold, ::testing::Values(Held::owned, Held::borrowed, Held::pinned),
                         [](const auto& test) { return held_names.at(test.index); });

}  // namespace
}  // namespace tensorbus::testing
