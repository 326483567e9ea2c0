#pragma once

#include <functional>
#include <thread>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <tensorbus/tensorbus.h>

#include "tests/support/broker.h"
#include "tests/support/child.h"
#include "tests/support/proc.h"

// Expects an Error with this code, whose message has this text.
#define EXPECT_FAILS(expression, code, text) \
  EXPECT_TRUE(::tensorbus::testing::fails([&] { (void)(expression); }, ::tensorbus::ErrorCode::code, text))

namespace tensorbus::testing {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

inline constexpr std::int64_t mib = 1 << 20;

::testing::AssertionResult fails(const std::function<void()>& action, ErrorCode code, std::string_view text);

// For a state that announces itself with no event.
bool eventually(const std::function<bool()>& condition);

// An int64 tensor of so many bytes, which counts up from `first`.
Tensor counting(Bus& bus, std::int64_t bytes, std::int64_t first = 0);
bool counts_from(const Tensor& tensor, std::int64_t first = 0);

// Overwrites whatever memory of this size the process would reuse by now.
void scribble(Bus& bus, std::int64_t bytes);

// The elements of an int64 tensor, in row-major order.
Dims elements(const Tensor& tensor);

// Returns once the thread, or the process's first thread, sleeps in a call that the broker has read.
void await_waiting(Bus& bus, pid_t thread);

// A thread whose one call is waiting at the broker by the time that the constructor returns.
class WaitingThread {
 public:
  WaitingThread(Bus& bus, const std::function<void()>& call) : WaitingThread(call, false) {
    await_waiting(bus, id_);
  }
  // For a broker that is stopped, while no other thread waits.
  explicit WaitingThread(const std::function<void()>& call) : WaitingThread(call, true) {}

 private:
  WaitingThread(const std::function<void()>& call, bool until_it_polls);

  pid_t id_ = 0;
  std::jthread thread_;
};

// A test with a broker of its own, which connect() reaches, in its children too.
class BusTest : public ::testing::Test {
 protected:
  explicit BusTest(BrokerOptions options = {});
  // The broker must stop cleanly, which under a sanitizer means without a report.
  void TearDown() override;

  bool storages_become(std::uint64_t count);

  Broker broker;
  Bus bus;
};

}  // namespace tensorbus::testing
