// The broker's side of CUDA, which needs no driver.
#include <fcntl.h>
#include <sys/socket.h>

#include "proto/bundle.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

using proto::StorageSpec;

constexpr proto::DeviceId some_gpu{1, 2};

wire::Request adding(std::uint64_t bytes, const std::string& ipc_handle = "") {
  wire::Request request;
  proto::write_id(*request.mutable_add_device_segment()->mutable_device(), some_gpu);
  request.mutable_add_device_segment()->set_device_bytes(1024 * mib);
  request.mutable_add_device_segment()->set_bytes(bytes);
  request.mutable_add_device_segment()->set_ipc_handle(ipc_handle);
  return request;
}

wire::Reply reserve(RawClient& client, proto::SegmentId segment) {
  wire::Request request;
  request.mutable_reserve()->set_segment(segment);
  return client.call(request);
}

wire::Request attaching(proto::SegmentId segment) {
  wire::Request request;
  request.set_attach(segment);
  return request;
}

base::SharedFd some_file() { return std::make_shared<base::Fd>(open("/dev/null", O_RDWR | O_CLOEXEC)); }

class DeviceProtocol : public BusTest {
 protected:
  void TearDown() override {
    EXPECT_TRUE(eventually([&] { return bus.stats().segments == 0; }));
    for (const DeviceStats& device : bus.stats().devices)
      EXPECT_EQ(device.reserved_bytes + device.live_bytes, 0);
    BusTest::TearDown();
  }

  std::string fate_of_storage(const std::function<void(StorageSpec&, RawClient&)>& spoil) {
    RawClient client(broker.socket());
    client.open_channel("jobs");
    StorageSpec storage{{1, 1}, StorageKind::cuda, 64, client.call(adding(2 * mib)).number(), 0, some_gpu};
    reserve(client, storage.segment);
    client.call(attaching(storage.segment), some_file());
    spoil(storage, client);
    wire::Request request;
    request.mutable_send()->set_handle(1);
    *request.mutable_send()->mutable_bundle() = bundle_of(storage, {1}, {1});
    client.notify(request);
    return client.farewell();
  }
};

TEST_F(DeviceProtocol, AStorageMustLieInABackedSegmentOfItsOwnDevice) {
  EXPECT_THAT(fate_of_storage([](auto& storage, auto&) { storage.offset = 2 * mib - 63; }),
              HasSubstr("outside its segment"));
  EXPECT_THAT(fate_of_storage([](auto& storage, auto&) { storage.device.low = 3; }),
              HasSubstr("another device"));
  EXPECT_THAT(fate_of_storage([](auto& storage, auto&) { storage.kind = StorageKind::cpu; }),
              HasSubstr("does not fit its device"));
  EXPECT_THAT(fate_of_storage([](auto& storage, auto& client) { storage.segment = client.add_segment(); }),
              HasSubstr("another device"));
  EXPECT_THAT(fate_of_storage([](auto& storage, auto& client) {
                storage.segment = client.call(adding(2 * mib)).number();
              }),
              HasSubstr("unsealed"));
}

TEST_F(DeviceProtocol, AClientsFalseGpusAndFalseSizesHoldUpNoLaterClient) {
  {
    RawClient liar(broker.socket());
    for (std::uint64_t number = 3; number < 3 + 1024; ++number) {
      wire::Request request = adding(2 * mib);
      request.mutable_add_device_segment()->mutable_device()->set_low(number);
      ASSERT_FALSE(liar.call(request).has_failure());
    }
    EXPECT_THAT(liar.call(adding(2 * mib)).failure().message(), HasSubstr("at most 1024 GPUs"));
  }
  ASSERT_TRUE(eventually([&] { return bus.stats().segments == 0; }));
  RawClient client(broker.socket());
  wire::Request tiny = adding(2 * mib);
  tiny.mutable_add_device_segment()->set_device_bytes(0);
  EXPECT_FALSE(client.call(tiny).has_failure());
  EXPECT_FALSE(reserve(client, client.call(adding(2 * mib)).number()).has_failure());
}

TEST_F(DeviceProtocol, AFloodOfRequestsToTrimIsNotPassedOn) {
  constexpr int flood = 10'000;
  RawClient owner(broker.socket());
  owner.add_segment();
  RawClient flooder(broker.socket());
  wire::Request request;
  request.mutable_ask_to_trim();
  for (int sent = 0; sent < flood; ++sent) flooder.notify(request);
  request.mutable_ping();
  flooder.call(request);
  owner.try_post(request);
  int heard = 0;
  while (owner.next_event().value_or(wire::Event()).has_trim_for_ms()) ++heard;
  EXPECT_GT(heard, 0);
  EXPECT_LT(heard, flood / 10);
}

TEST_F(DeviceProtocol, ASegmentMustBePossibleAndPaidForBeforeItIsAttached) {
  RawClient client(broker.socket());
  for (const wire::Request& request : {adding(0), adding(std::uint64_t{1} << 60), adding(2 * mib, "short")}) {
    EXPECT_THAT(client.call(request).failure().message(), HasSubstr("possible sizes"));
  }
  const proto::SegmentId too_large = client.call(adding(2048 * mib)).number();
  EXPECT_THAT(reserve(client, too_large).failure().message(), HasSubstr("--device-quota"));
  EXPECT_THAT(client.call(attaching(too_large)).failure().message(), HasSubstr("no file descriptor"));
  const auto own_socket = std::make_shared<base::Fd>(dup(client.socket()));
  EXPECT_THAT(client.call(attaching(too_large), own_socket).failure().message(), HasSubstr("a socket"));
  client.try_post(attaching(too_large), some_file());
  EXPECT_THAT(client.farewell(), HasSubstr("not reserved"));
}

using WithoutAGpu = BusTest;

TEST_F(WithoutAGpu, TheDriverIsLeftAloneUntilARequestWhichSaysWhyItFails) {
  Child child = Child::spawn([](Link& /*parent*/) {
    set_environment("CUDA_VISIBLE_DEVICES", "");
    Bus own = connect();
    own.put("batch", counting(own, mib));
    EXPECT_TRUE(counts_from(own.get("batch").tensor()));
    EXPECT_THAT(read_file("/proc/self/maps"), Not(HasSubstr("libcuda")));
    EXPECT_FAILS(own.empty({1}, DType::uint8, Device::cuda()), unavailable, "CUDA driver");
    std::array<std::byte, 8> memory{};
    EXPECT_FAILS(own.borrow(memory.data(), {8}, DType::uint8, nullptr), unavailable, "CUDA driver");
    EXPECT_FAILS(own.get("batch").tensor().storage().pin(Device::cuda()), unavailable, "CUDA driver");
  });
  EXPECT_EQ(child.wait(), 0);
}

}  // namespace
}  // namespace tensorbus::testing
