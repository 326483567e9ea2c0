#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Identity = BusTest;
using Fidelity = BusTest;
using Copies = BusTest;

// The value after a trip through another process, which rebuilds it and sends it on.
Value echoed(Bus& bus, const Value& value, Copy copy = Copy::if_needed) {
  bus.channel("there").send(value, {.copy = copy});
  Child echo = Child::spawn(
      [](Link& /*parent*/) { connect().channel("back").send(connect().channel("there").recv()); });
  EXPECT_EQ(echo.wait(), 0);
  return bus.channel("back").recv(no_wait);
}

auto layout_of(const Tensor& view) {
  return std::tuple(view.dtype(), view.shape(), view.strides(), view.offset(), view.flags());
}

TEST_F(Identity, OneIdIsOneObjectOverEveryRouteAndBus) {
  const Child receiver = Child::spawn([](Link& parent) {
    Subscription topic = connect().subscribe("topic", {.overflow = Overflow::drop_oldest});
    parent.say();
    const std::vector<Value> arrivals{connect().redeem(parent.hear()), connect().get("name"),
                                      connect().channel("channel").recv(patience), topic.recv(patience)};
    for (const Value& value : arrivals) {
      for (const int kind : {0, 1})
        EXPECT_EQ(value.at(kind).tensor().storage(), arrivals[0].at(kind).tensor().storage());
    }
    parent.say(arrivals[0].at(1).tensor().storage().id().value());
  });
  const Value value = List{counting(bus, 64), bus.empty({8}, DType::int64, Device::meta())};
  receiver.hear();
  bus.put("name", value);
  bus.channel("channel").send(value);
  bus.publish("topic", value);
  receiver.say(bus.ticket(value));
  EXPECT_EQ(receiver.hear(), value.at(1).tensor().storage().id());
}

TEST_F(Identity, AStorageComesBackToItsCreatorAsItself) {
  for (const Device device : {Device::cpu(), Device::meta()}) {
    const Tensor tensor = bus.empty({4, 4}, DType::int64, device);
    EXPECT_EQ(echoed(bus, tensor.select(0, 2)).tensor().storage(), tensor.storage());
  }
}

TEST_F(Identity, AnotherPathToTheBrokerIsTheSameConnection) {
  const TempFolder folder;
  create_symlink(broker.socket(), folder / "link");
  const Tensor tensor = counting(bus, 64);
  bus.put("name", tensor);
  EXPECT_EQ(connect(folder / "link").get("name").tensor().storage(), tensor.storage());
  EXPECT_EQ(bus.stats().clients, 1);
}

TEST_F(Identity, ReusedBytesGetANewId) {
  std::set<std::optional<std::string>> ids;
  std::set<void*> addresses;
  for (int round = 0; round < 50; ++round) {
    bus.stats();
    const Tensor tensor = bus.empty({4096}, DType::uint8);
    bus.put("name", tensor);
    ids.insert(tensor.storage().id());
    addresses.insert(tensor.data());
  }
  EXPECT_EQ(ids.size(), 50);
  EXPECT_LE(addresses.size(), 2);
}

TEST_F(Identity, MetaStoragesOfEqualSizeStayApartAndCostNothing) {
  const Tensor huge = bus.empty({1 << 20, 1 << 20}, DType::uint8, Device::meta());
  bus.put("plan", List{huge, huge.select(0, 5), bus.empty(huge.shape(), DType::uint8, Device::meta())});
  Child reader = Child::spawn([](Link& /*parent*/) {
    const Value plan = connect().get("plan");
    EXPECT_EQ(plan.at(0).tensor().storage(), plan.at(1).tensor().storage());
    EXPECT_NE(plan.at(0).tensor().storage(), plan.at(2).tensor().storage());
    EXPECT_EQ(plan.at(1).tensor().storage().size_bytes(), std::uint64_t{1} << 40);
    EXPECT_FAILS(plan.at(0).tensor().data(), invalid_argument, "meta tensor has no bytes");
  });
  EXPECT_EQ(reader.wait(), 0);
  EXPECT_EQ(huge.transpose(0, 1).contiguous().storage().kind(), StorageKind::meta);
  EXPECT_EQ(bus.stats().reserved_bytes, 0);
}

TEST_F(Identity, ATensorThatIsInAValueTwiceArrivesAsOne) {
  const Tensor tied = counting(bus, 64);
  for (const Copy copy : {Copy::if_needed, Copy::always}) {
    const Value arrived = echoed(bus, List{tied, tied.slice(0, 0, 8), Dict{{"again", tied}}}, copy);
    EXPECT_EQ(arrived.at(0).tensor().identity(), arrived.at(2).at("again").tensor().identity());
    EXPECT_NE(arrived.at(0).tensor().identity(), arrived.at(1).tensor().identity());
  }
}

TEST_F(Fidelity, EveryDTypeLayoutAndFlagArrivesAsSent) {
  List views;
  for (int number = 1; number <= static_cast<int>(DType::bits16); ++number) {
    const TensorFlags flags{number % 2 == 0, number % 3 == 0, number % 5 == 0, number % 7 == 0,
                            static_cast<Framework>(number % 3)};
    const Tensor cube = bus.zeros({2, 3, 4}, static_cast<DType>(number)).with_flags(flags);
    views.insert(views.end(), {cube, cube.permute({2, 0, 1}), cube.slice(1, 2, 0, -1), cube.slice(2, 3, 3),
                               cube.as_strided({}, {}, 23), cube.select(0, 1).expand({5, 3, 4})});
  }
  views.insert(views.end(), {bus.empty({0, 7}, DType::float32), bus.zeros(Dims(64, 1), DType::int8)});
  const Value back = echoed(bus, views);
  ASSERT_EQ(back.list().size(), views.size());
  for (std::size_t index = 0; index < views.size(); ++index) {
    EXPECT_EQ(layout_of(back.at(index).tensor()), layout_of(views[index].tensor()));
    EXPECT_EQ(back.at(index).tensor().data(), views[index].tensor().data());
  }
}

TEST_F(Fidelity, EveryKindOfValueArrivesAsSent) {
  const Storage storage = counting(bus, 64).storage();
  const std::string text("naïve\0text", 11);
  const Bytes bytes{std::byte{0xFF}, std::byte{0}};
  const Value back =
      echoed(bus, Dict{{"z", nullptr},
                       {-5, Tuple{{false, std::numeric_limits<std::int64_t>::min(), -0.0, NAN}}},
                       {"a", List{text, bytes, List{}, Dict{}}},
                       {"", Composite{"sparse", {{"values", storage}}}}});
  EXPECT_EQ(back.dict().begin()->first, Key("z"));
  EXPECT_EQ(back.at("z").kind(), Value::Kind::none);
  EXPECT_FALSE(back.at(-5).tuple().items[0].boolean());
  EXPECT_EQ(back.at(-5).at(1).integer(), std::numeric_limits<std::int64_t>::min());
  EXPECT_TRUE(std::signbit(back.at(-5).at(2).real()));
  EXPECT_TRUE(std::isnan(back.at(-5).at(3).real()));
  EXPECT_EQ(back.at("a").at(0).string(), text);
  EXPECT_EQ(back.at("a").at(1).bytes(), bytes);
  EXPECT_TRUE(back.at("a").at(2).list().empty());
  EXPECT_EQ(back.at("a").at(3).dict().size(), 0);
  EXPECT_EQ(back.at("").composite().tag, "sparse");
  EXPECT_EQ(back.at("").at("values").storage(), storage);
}

TEST_F(Fidelity, AStorageMayBeLargerThan4GiB) {
  const std::int64_t bytes = 4097 * mib;
  const Tensor huge = bus.empty({bytes}, DType::uint8);
  huge.data<std::uint8_t>()[bytes - 1] = 42;
  bus.put("tail", huge.select(0, -1));
  const Child reader = Child::spawn([](Link& parent) {
    const Tensor tail = connect().get("tail").tensor();
    EXPECT_EQ(*tail.data<std::uint8_t>(), 42);
    parent.say(tail.offset());
  });
  EXPECT_EQ(reader.hear_number(), bytes - 1);
}

TEST_F(Fidelity, AValuePastALimitIsRefusedWithItsPath) {
  Value nested = 1;
  for (int depth = 0; depth < 128; ++depth) nested = List{{nested}};
  EXPECT_EQ(echoed(bus, nested).kind(), Value::Kind::list);
  Channel channel = bus.channel("channel");
  EXPECT_FAILS(channel.send(Dict{{"deep", nested}}), invalid_argument, "more than 128 deep");
  EXPECT_FAILS(channel.send(Dict{{"a", List{1, "\xff"}}}), invalid_argument,
               "value[\"a\"][1]: its text is not UTF-8");
  EXPECT_FAILS(channel.send(Bytes(257 * mib)), invalid_argument, "may take 256 MiB");
  EXPECT_FAILS(bus.empty({1 << 30, 1 << 30, 1 << 30}, DType::uint8), invalid_argument, "overflows");
  EXPECT_FAILS(bus.empty({-1}, DType::uint8), invalid_argument, "negative size");
  EXPECT_FALSE(channel.try_recv());
}

TEST_F(Copies, AllHoldersSeeEachOthersWrites) {
  const Tensor matrix = bus.zeros({2, 2}, DType::int64);
  bus.put("column", matrix.select(1, 1));
  Child writer = Child::spawn(
      [](Link& /*parent*/) { *connect().get("column").tensor().select(0, 1).data<std::int64_t>() = 9; });
  EXPECT_EQ(writer.wait(), 0);
  EXPECT_THAT(elements(matrix), ElementsAre(0, 0, 0, 9));
}

TEST_F(Copies, ViewsOfPrivateMemoryShareOneCopyOfTheSpanThatTheyCover) {
  Dims numbers(100);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor base = wrap(numbers.data(), {100}, DType::int64);
  const Tensor bytes(base.storage(), DType::uint8, {8}, {1}, 19 * 8 + 3);
  const Value back =
      echoed(bus, List{base.slice(0, 20, 23), base.slice(0, 29, 26, -1), bytes, base.slice(0, 0, 0)});
  numbers[20] = -1;
  EXPECT_THAT(elements(back.at(0).tensor()), ElementsAre(20, 21, 22));
  EXPECT_THAT(elements(back.at(1).tensor()), ElementsAre(29, 28, 27));
  EXPECT_EQ(back.at(2).tensor().offset(), 3);
  EXPECT_EQ(back.at(2).tensor().data<std::uint8_t>()[5], 20);
  for (const Value& view : back.list()) EXPECT_EQ(view.tensor().storage(), back.at(0).tensor().storage());
  EXPECT_EQ(back.at(0).tensor().storage().size_bytes(), 11 * 8);
}

TEST_F(Copies, CanBeForcedOrForbidden) {
  const Tensor shared = counting(bus, 64);
  const Tensor snapshot = echoed(bus, shared, Copy::always).tensor();
  *shared.data<std::int64_t>() = -1;
  EXPECT_TRUE(counts_from(snapshot));
  EXPECT_EQ(bus.share(shared, Copy::never).tensor().storage(), shared.storage());
  std::int64_t number = 5;
  EXPECT_FAILS(bus.share(Dict{{"x", wrap(&number, {}, DType::int64)}}, Copy::never), invalid_argument,
               "value[\"x\"]: its storage is not on this bus");
  EXPECT_TRUE(bus.share(wrap(&number, {}, DType::int64)).tensor().storage().id());
  EXPECT_THAT(elements(bus.copy_from(&number, {1}, DType::int64)), ElementsAre(5));
}

TEST_F(Copies, AnotherBrokersTensorsAreCopiedAndItsMetaViewsKeepTheirAliasing) {
  const Broker elsewhere;
  Bus other = elsewhere.connect();
  const Tensor real = counting(other, 64);
  const Tensor meta = other.empty({4, 4}, DType::int8, Device::meta());
  const Value first = echoed(bus, List{real, meta});
  EXPECT_NE(first.at(0).tensor().data(), real.data());
  EXPECT_TRUE(counts_from(first.at(0).tensor()));
  const Tensor row = echoed(bus, meta.select(0, 3)).tensor();
  EXPECT_EQ(row.storage(), first.at(1).tensor().storage());
  EXPECT_EQ(row.offset(), 12);
}

TEST_F(Copies, ZerosAreZerosInReusedMemory) {
  for (const std::int64_t bytes : {std::int64_t{64}, 3 * mib, 40 * mib}) {
    scribble(bus, bytes / 16);
    const Tensor zeros = bus.zeros({bytes}, DType::uint8);
    EXPECT_EQ(std::string_view(static_cast<char*>(zeros.data()), zeros.size_bytes()).find_first_not_of('\0'),
              std::string_view::npos);
  }
}

}  // namespace
}  // namespace tensorbus::testing
