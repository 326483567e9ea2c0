#include "tests/support/fixture.h"

#include <sys/syscall.h>

#include <csignal>
#include <cstring>
#include <future>
#include <numeric>

namespace tensorbus::testing {

::testing::AssertionResult fails(const std::function<void()>& action, ErrorCode code, std::string_view text) {
  try {
    action();
  } catch (const Error& failure) {
    if (failure.code() == code && std::string_view(failure.what()).find(text) != std::string_view::npos) {
      return ::testing::AssertionSuccess();
    }
    return ::testing::AssertionFailure()
           << "it threw code " << static_cast<int>(failure.code()) << ": " << failure.what();
  }
  return ::testing::AssertionFailure() << "it threw nothing";
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

Tensor counting(Bus& bus, std::int64_t bytes, std::int64_t first) {
  Tensor tensor = bus.empty({bytes / 8}, DType::int64);
  std::iota(tensor.data<std::int64_t>(), tensor.data<std::int64_t>() + tensor.numel(), first);
  return tensor;
}

bool counts_from(const Tensor& tensor, std::int64_t first) {
  const auto* data = tensor.data<const std::int64_t>();
  const std::int64_t count = tensor.numel();
  for (std::int64_t index = 0; index < count; ++index) {
    if (data[index] != first + index) return false;
  }
  return count > 0;
}

void scribble(Bus& bus, std::int64_t bytes) {
  bus.stats();  // Its request carries this process's releases, and its reply follows the frees.
  std::vector<Tensor> junk;
  while (junk.size() < 8) {
    std::memset(junk.emplace_back(bus.empty({bytes}, DType::uint8)).data(), 0xEE,
                static_cast<std::size_t>(bytes));
  }
}

Dims elements(const Tensor& tensor) {
  Dims numbers(static_cast<std::size_t>(tensor.numel()));
  tensor.copy_to(numbers.data());
  return numbers;
}

namespace {

bool is_in_system_call(pid_t thread, long number) {
  return read_file("/proc/" + std::to_string(thread) + "/syscall").starts_with(std::to_string(number) + " ");
}

}  // namespace

void await_waiting(Bus& bus, pid_t thread) {
  // The first sleep may be for the lock, which the call in between has had.
  for (int pass = 0; pass < 2; ++pass) {
    ASSERT_TRUE(eventually(
        [&] { return is_in_system_call(thread, SYS_ppoll) || is_in_system_call(thread, SYS_futex); }));
    bus.stats();
  }
}

WaitingThread::WaitingThread(const std::function<void()>& call, bool until_it_polls) {
  const auto started = std::make_shared<std::promise<pid_t>>();
  std::future<pid_t> id = started->get_future();
  thread_ = std::jthread([started, call] {
    started->set_value(gettid());
    call();
  });
  id_ = id.get();
  EXPECT_TRUE(!until_it_polls || eventually([this] { return is_in_system_call(id_, SYS_ppoll); }));
}

BusTest::BusTest(BrokerOptions options) : broker(std::move(options)), bus(broker.connect()) {
  broker.make_current();
}

void BusTest::TearDown() {
  if (broker.keeper().pid() == 0) return;
  EXPECT_EQ(broker.keeper().end(SIGTERM), 0) << broker.log();
  EXPECT_THAT(broker.log(), Not(HasSubstr("died")));
}

bool BusTest::storages_become(std::uint64_t count) {
  return eventually([&] { return bus.stats().storages == count; });
}

}  // namespace tensorbus::testing
