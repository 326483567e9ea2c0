#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <random>
#include <thread>

#include "base/unix_socket.h"
#include "proto/bundle.h"
#include "proto/limits.h"
#include "proto/segment_file.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

using proto::StorageSpec;

// Whatever one client does, a bystander's name, queued value and connection are as they were.
class Protocol : public BusTest {
 protected:
  Protocol() {
    bus.put("name", treasure);
    jobs.send(treasure);
  }

  void TearDown() override {
    EXPECT_EQ(bus.get("name").tensor().storage(), treasure.storage());
    EXPECT_EQ(jobs.recv_many(10, no_wait).size(), 1);
    EXPECT_TRUE(counts_from(treasure));
    EXPECT_TRUE(storages_become(1));
    BusTest::TearDown();
  }

  // Why the broker ends the connection of a client that has a segment, and sends what `make` makes for it.
  std::string fate_of_sending(const std::function<wire::Bundle(StorageSpec own)>& make) {
    RawClient client(broker.socket());
    client.open_channel("jobs");
    wire::Request request;
    request.mutable_send()->set_handle(1);
    *request.mutable_send()->mutable_bundle() = make({{1, 1}, StorageKind::cpu, 64, client.add_segment(), 0});
    client.notify(request);
    return client.farewell();
  }

  std::string fate_of_storage(const std::function<void(StorageSpec&)>& spoil) {
    return fate_of_sending([&](StorageSpec storage) {
      spoil(storage);
      return bundle_of(storage, {1}, {1});
    });
  }

  std::string fate_of_notice(const std::function<void(wire::Request&)>& fill,
                             base::SharedFd descriptor = nullptr) {
    RawClient client(broker.socket());
    wire::Request request;
    fill(request);
    client.notify(request, std::move(descriptor));
    return client.farewell();
  }

  std::string fate_of_bytes(std::string_view bytes) {
    RawClient client(broker.socket());
    client.send_bytes(bytes);
    return client.farewell();
  }

  [[nodiscard]] proto::StorageId treasure_id() const {
    const std::string id = treasure.storage().id().value();
    return {std::stoull(id.substr(0, 16), nullptr, 16), std::stoull(id.substr(16), nullptr, 16)};
  }

  Tensor treasure = counting(bus, 64);
  Channel jobs = bus.channel("jobs");
};

base::SharedFd memfd_with(int seals) {
  auto file = std::make_shared<base::Fd>(memfd_create("odd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  EXPECT_EQ(ftruncate(file->get(), 4096), 0);
  EXPECT_EQ(fcntl(file->get(), F_ADD_SEALS, seals), 0);
  return file;
}

TEST_F(Protocol, TextThatEndsInTheMiddleOfALetterIsOnlyEscaped) {
  RawClient client(broker.socket(), false);
  wire::Request request;
  request.mutable_hello()->set_version(proto::protocol_version);
  request.mutable_hello()->set_features(proto::required_features);
  request.mutable_hello()->mutable_process()->set_label(std::string(63, 'a') + "名");
  EXPECT_TRUE(client.call(request).has_welcome());
  request.mutable_get()->set_name("a\xc4");
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr(R"("a\xc4")"));
}

TEST_F(Protocol, AMalformedFrameEndsItsConnection) {
  using namespace std::string_literals;
  EXPECT_THAT(fate_of_bytes("GET / HTTP/1.1\r\n\r\n"), HasSubstr("too large"));
  EXPECT_THAT(fate_of_bytes("\3\0\0\0\0\0\0\0\xff\xff\xff"s), HasSubstr("not a request"));
  EXPECT_THAT(fate_of_bytes("\0\0\0\0\1\0\0\0"s), HasSubstr("claims descriptors"));
  EXPECT_THAT(fate_of_bytes("\0\0\0\0\0\0\0\0"s), HasSubstr("no known notice"));
  EXPECT_THAT(fate_of_notice([](wire::Request& request) { request.set_id(1); }),
              HasSubstr("not larger than the last"));
  RawClient rude(broker.socket(), false);
  rude.try_post({});
  EXPECT_THAT(rude.farewell(), HasSubstr("a greeting comes first"));
}

TEST_F(Protocol, AViewMustLieInItsStorage) {
  const auto fate_of_view = [&](const Dims& shape, const Dims& strides, std::int64_t offset) {
    return fate_of_sending([&](const StorageSpec& own) { return bundle_of(own, shape, strides, offset); });
  };
  EXPECT_THAT(fate_of_view({17}, {1}, 0), HasSubstr("outside its storage"));
  EXPECT_THAT(fate_of_view({2}, {-1}, 0), HasSubstr("outside its storage"));
  EXPECT_THAT(fate_of_view({1}, {1}, std::int64_t{1} << 62), HasSubstr("outside its storage"));
  EXPECT_THAT(fate_of_view({std::int64_t{1} << 32, std::int64_t{1} << 32}, {0, 0}, 0),
              HasSubstr("overflows"));
  EXPECT_THAT(fate_of_view(Dims(65, 1), Dims(65, 1), 0), HasSubstr("rank 65"));
}

TEST_F(Protocol, AStorageMustLieInWhatItsSenderReserved) {
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.offset = 2 * mib; }),
              HasSubstr("outside the reserved"));
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.bytes = mib << 40; }),
              HasSubstr("more than was reserved"));
  const auto overlapping = [](StorageSpec own) {
    own.bytes = 2 * mib;
    wire::Bundle bundle = bundle_of(own, {1}, {1});
    ++own.id.low;
    proto::append_storage(*bundle.mutable_storages(), own);
    return bundle;
  };
  EXPECT_THAT(fate_of_sending(overlapping), HasSubstr("more than was reserved"));
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.offset = ~std::uint64_t{63}; }),
              HasSubstr("overflows"));
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.offset = 4; }), HasSubstr("misaligned"));
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.segment = 1; }),
              HasSubstr("not its sender's"));
  EXPECT_THAT(fate_of_storage([](StorageSpec& storage) { storage.segment = 0; }), HasSubstr("no segment"));
}

TEST_F(Protocol, KnowingAnIdGrantsNothing) {
  EXPECT_THAT(fate_of_storage([&](StorageSpec& storage) { storage.id = treasure_id(); }),
              HasSubstr("does not hold"));
  EXPECT_THAT(fate_of_notice([&](wire::Request& request) {
                request.mutable_release()->add_id_high(treasure_id().high);
                request.mutable_release()->add_id_low(treasure_id().low);
                request.mutable_release()->add_count(1);
              }),
              HasSubstr("more holds than its sender has"));
  EXPECT_THAT(fate_of_notice([](wire::Request& request) { request.set_disown(1); }),
              HasSubstr("not its sender's"));
  EXPECT_THAT(fate_of_notice([](wire::Request& request) { request.set_close(1); }), HasSubstr("not open"));
}

TEST_F(Protocol, ADescriptorMustBeASealedMemfd) {
  constexpr int sound = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
  RawClient client(broker.socket());
  wire::Request request;
  request.mutable_add_segment();
  for (const int seals : {0, sound & ~F_SEAL_SHRINK, sound & ~F_SEAL_SEAL, sound | F_SEAL_FUTURE_WRITE}) {
    EXPECT_THAT(client.call(request, memfd_with(seals)).failure().message(), HasSubstr("exactly the seals"));
  }
  const auto device = std::make_shared<base::Fd>(open("/dev/zero", O_RDWR | O_CLOEXEC));
  EXPECT_THAT(client.call(request, device).failure().message(), HasSubstr("must be a memfd"));
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("no file descriptor"));

  const proto::SegmentId segment = client.call(request, memfd_with(sound)).number();
  request.mutable_seal()->set_segment(segment);
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("exactly the seals"));
  EXPECT_THAT(fate_of_notice([](wire::Request& fork) { fork.mutable_fork(); }, device),
              HasSubstr("Unix stream socket"));
}

TEST_F(Protocol, AReadonlyNameTakesOnlySealedStorages) {
  RawClient client(broker.socket());
  wire::Request request;
  request.mutable_put()->set_name("name");
  request.mutable_put()->set_readonly(true);
  *request.mutable_put()->mutable_bundle() =
      bundle_of({{1, 1}, StorageKind::cpu, 64, client.add_segment(), 0}, {1}, {1});
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("not sealed"));
}

TEST_F(Protocol, ASendNeedsCredit) {
  const Channel narrow = bus.channel("narrow", 1);
  RawClient client(broker.socket());
  client.open_channel("narrow");
  wire::Request request;
  request.mutable_send()->set_handle(1);
  proto::append_record(*request.mutable_send()->mutable_bundle()->mutable_nodes(), wire::Node());
  client.notify(request);
  client.notify(request);
  EXPECT_THAT(client.farewell(), HasSubstr("no credit"));
}

TEST_F(Protocol, AnExpelledClientKeepsItsHoldsUntilItHangsUp) {
  bus.put("other", counting(bus, 64));
  RawClient client(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("other");
  client.call(request);
  bus.delete_name("other");
  client.notify({});
  client.farewell();
  EXPECT_EQ(bus.stats().storages, 2);
}

TEST_F(Protocol, SoDoesAChildThatItForksUnawares) {
  bus.put("other", counting(bus, 64));
  std::optional<RawClient> client(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("other");
  client->call(request);
  bus.delete_name("other");
  client->notify({});
  client->farewell();
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
  const base::Fd childs_end(ends[0]);
  request.mutable_fork();
  client->notify(request, std::make_shared<base::Fd>(ends[1]));
  client.reset();
  await_readable(childs_end.get(), "the child's farewell");
  broker.crash();
  EXPECT_EQ(bus.stats().storages, 2);
}

TEST_F(Protocol, EachDescriptorGoesWithItsOwnFrameWhateverIsAheadOfIt) {
  wire::Request filler;
  // Some of these put the header of a frame with a descriptor across the end of one read.
  for (const std::size_t ahead : {2030U, 2040U, 2041U, 2044U, 2047U, 2048U, 2049U, 3000U, 30'000U}) {
    RawClient client(broker.socket());
    broker.stop();
    for (std::size_t left = ahead; left > 0;) {
      const std::size_t bytes = left < 120 ? left : 60;
      filler.mutable_rename()->set_label("-");
      filler.mutable_rename()->set_label(
          std::string(1 + bytes - sizeof(proto::FrameHeader) - filler.ByteSizeLong(), '-'));
      // The kernel charges each write so much that the socket would not take them one by one.
      client.queue(filler);
      left -= bytes;
    }
    wire::Request add;
    add.mutable_add_segment();
    for (const std::uint64_t pieces : {1U, 2U}) {
      ASSERT_TRUE(client.try_post(add, std::make_shared<base::Fd>(proto::create_segment_file(
                                           pieces * proto::piece_bytes, proto::SegmentState::writable))));
    }
    broker.resume();
    EXPECT_FALSE(client.next_event().value().reply().has_failure()) << ahead;
    wire::Request reserve;
    reserve.mutable_reserve()->set_segment(client.next_event().value().reply().number());
    reserve.mutable_reserve()->set_count(2);
    EXPECT_FALSE(client.call(reserve).has_failure()) << ahead;
  }
}

TEST_F(Protocol, AHandleMayBeReopenedWhileItsValuesAreUnread) {
  bus.channel("large").send(Bytes(mib));
  RawClient client(broker.socket());
  client.open_channel("large");
  wire::Request request;
  request.mutable_receive()->set_handle(1);
  request.mutable_receive()->set_most(1);
  client.try_post(request);
  request.set_close(1);
  client.notify(request);
  request.mutable_open()->set_handle(1);
  request.mutable_open()->set_role(wire::Open::PUBLISHER);
  request.mutable_open()->set_name("topic");
  client.try_post(request);
  bus.stats();
  EXPECT_EQ(bus.stats().clients, 2);
}

TEST_F(Protocol, NoRequestGetsAnAnswerOutOfProportion) {
  RawClient client(broker.socket());
  wire::Request request;
  request.set_delete_name(std::string(mib, '\0'));
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("1 to 1024 bytes"));
  request.set_delete_channel(std::string(mib, '\0'));
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("1 to 1024 bytes"));
  for (int name = 0; name < 100; ++name) bus.put(std::to_string(name), treasure);
  EXPECT_FAILS(bus.holders(std::vector(100'000, treasure.storage())), unavailable, "too many holders");
}

TEST_F(Protocol, ANewerClientGetsThisVersionAndAnErrorForANewerCall) {
  RawClient client(broker.socket(), false);
  wire::Request request;
  request.mutable_hello()->set_version(99);
  request.mutable_hello()->set_features(~std::uint64_t{0});
  const wire::Welcome welcome = client.call(request).welcome();
  EXPECT_EQ(welcome.version(), 1);
  EXPECT_EQ(welcome.features(), 7);
  ASSERT_TRUE(request.ParseFromString(std::string("\xa2\x06\0", 3)));  // An empty message in field 100.
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("Upgrade tensorbusd"));
}

TEST_F(Protocol, AClientThatLacksAFeatureIsRefusedInTheGreeting) {
  for (const std::uint64_t features : {0U, 3U, 5U, 6U}) {
    wire::Request request;
    request.mutable_hello()->set_version(1);
    request.mutable_hello()->set_features(features);
    EXPECT_THAT(RawClient(broker.socket(), false).call(request).failure().message(),
                HasSubstr("Upgrade tensorbus."));
  }
}

TEST(OlderBroker, ItIsRefusedInTheGreeting) {
  const TempFolder folder;
  const base::Fd listener = base::stream_socket();
  const sockaddr_un address = base::socket_address(folder / "old.sock");
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  base::Fd accepted;
  const std::jthread broker([&] {
    accepted = base::Fd(accept(listener.get(), nullptr, nullptr));
    wire::Event event;
    event.mutable_reply()->set_id(1);
    event.mutable_reply()->mutable_welcome()->set_version(1);
    proto::FrameWriter writer;
    writer.append(event);
    writer.flush(accepted.get());
  });
  EXPECT_FAILS(connect(folder / "old.sock"), unavailable, "Upgrade tensorbusd");
}

TEST_F(Protocol, ABindThatIsRefusedForTooManyWaitingCallsStillRegistersItsStorages) {
  RawClient client(broker.socket());
  wire::Request request;
  request.mutable_get()->set_name("never");
  request.mutable_get()->set_wait(true);
  for (std::size_t call = 0; call < proto::max_waiting_calls; ++call) client.try_post(request);
  proto::append_storage(*request.mutable_bind()->mutable_storages(), {{1, 1}, StorageKind::meta, 64});
  request.mutable_bind()->add_device_high(0);
  request.mutable_bind()->add_device_low(0);
  EXPECT_THAT(client.call(request).failure().message(), HasSubstr("calls waiting"));
  request.mutable_release()->add_id_high(1);
  request.mutable_release()->add_id_low(1);
  request.mutable_release()->add_count(1);
  client.notify(request);
  request.mutable_ping();
  EXPECT_NO_THROW(client.call(request));
}

TEST_F(Protocol, RequestsWithRandomDamageHarmNobodyElse) {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    RawClient client(broker.socket());
    client.open_channel("scratch");
    wire::Request request;
    request.mutable_send()->set_handle(1);
    *request.mutable_send()->mutable_bundle() =
        bundle_of({{2, static_cast<std::uint64_t>(round)}, StorageKind::cpu, 64, client.add_segment(), 0},
                  {2, 4}, {4, 1});
    std::string payload = request.SerializeAsString();
    for (int change = 0; change <= round % 3; ++change)
      payload[random() % payload.size()] = static_cast<char>(random());
    const proto::FrameHeader header{static_cast<std::uint32_t>(payload.size()), 0};
    client.send_bytes(std::string(reinterpret_cast<const char*>(&header), sizeof header) + payload);
    // What the broker lets through, a receiver can read.
    if (const auto value = bus.channel("scratch").try_recv(); value && value->kind() == Value::Kind::tensor) {
      EXPECT_LE(value->tensor().storage().size_bytes(), 2 * mib);
    }
  }
}

}  // namespace
}  // namespace tensorbus::testing
