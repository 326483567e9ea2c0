#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using ::testing::Pair;

constexpr Device meta = Device::meta();
constexpr Device far_gpu = Device::cuda(42);

class Meta : public BusTest {};

TEST_F(Meta, AViewMayStandForADeviceThatTheBusHasNoMemoryOn) {
  for (const Device device :
       {Device::other("vulkan"), Device::other("xpu", 0), Device::other("privateuseone", 3)}) {
    bus.put("plan", bus.empty({4}, DType::int64, Device::meta()).to(device));
    const Tensor plan = bus.get("plan").tensor();
    EXPECT_EQ(plan.device(), device);
    EXPECT_EQ(footprint(plan).at(device), 32);
    EXPECT_FAILS(bus.materialize(plan), invalid_argument, "no memory on " + device.name());
    EXPECT_FAILS(bus.empty({4}, DType::int64, device), invalid_argument, "no memory on");
    EXPECT_EQ(bus.materialize(plan, Device::cpu()).tensor().device(), Device::cpu());
  }
  EXPECT_EQ(Device::other("xpu", 1).name() + Device::other("vulkan").name(), "xpu:1vulkan");
  for (const char* type : {"", "cuda", "X\n", "a_very_long_type_indeed"})
    EXPECT_FAILS(Device::other(type), invalid_argument, "no other type of device");
}

TEST_F(Meta, ATwinMayStandForItsOriginalsDevice) {
  const Tensor real = counting(bus, 64);
  MetaConverter converter;
  const Tensor twin = converter.convert(real, true);
  EXPECT_EQ(twin.stands_for(), Device::cpu());
  EXPECT_EQ(twin.storage(), converter.convert(real).storage());
}

TEST_F(Meta, AViewKeepsTheDeviceThatItStandsForAndGivesNoPointer) {
  const Tensor plan = bus.empty({4, 6}, DType::int64, meta).to(far_gpu);
  bus.put("plan", List{plan.transpose(0, 1).slice(0, 1, 3).with_flags({.parameter = true}),
                       plan.standing_for(Device::cpu()), plan.standing_for(std::nullopt), plan.storage()});
  Child reader = Child::spawn([](Link& /*parent*/) {
    const Value got = connect().get("plan");
    const Tensor& view = got.at(0).tensor();
    EXPECT_EQ(view.device(), far_gpu);
    EXPECT_EQ(view.contiguous().device(), far_gpu);
    EXPECT_EQ(got.at(1).tensor().device(), Device::cpu());
    EXPECT_EQ(got.at(2).tensor().device(), meta);
    EXPECT_EQ(view.storage(), got.at(3).storage());
    EXPECT_EQ(view.storage().kind(), StorageKind::meta);
    for (const Tensor& any : {view, view.slice(0, 0, 0), got.at(1).tensor()}) {
      EXPECT_FAILS(any.data(), invalid_argument, "meta tensor has no bytes");
      EXPECT_FAILS(any.copy_to(nullptr), invalid_argument, "meta tensor has no bytes");
      EXPECT_FAILS(any.to_dlpack(), invalid_argument, "meta");
    }
  });
  EXPECT_EQ(reader.wait(), 0);
  EXPECT_FAILS(counting(bus, 8).standing_for(far_gpu), invalid_argument, "only a meta tensor");
  EXPECT_FAILS(plan.to(Device::cuda(-1)), invalid_argument, "cuda:-1");
}

TEST_F(Meta, ToGivesANewStorageAndViewsKeepTheOld) {
  const Tensor base = bus.empty({4, 6}, DType::int64, meta);
  const Tensor turned = base.transpose(0, 1);
  const Tensor moved = turned.to(far_gpu);
  const Tensor narrowed = moved.slice(0, 1, 3).to(DType::int16);
  EXPECT_EQ(turned.storage(), base.storage());
  EXPECT_NE(moved.storage(), base.storage());
  EXPECT_EQ(moved.strides(), turned.strides());
  EXPECT_EQ(narrowed.device(), far_gpu);
  EXPECT_EQ(narrowed.storage().size_bytes(), 2 * 4 * 2);
  EXPECT_EQ(moved.to(meta).stands_for(), std::nullopt);
  EXPECT_EQ(moved.to(far_gpu).to(DType::int64).identity(), moved.identity());
  EXPECT_FAILS(counting(bus, 8).to(DType::int8), invalid_argument, "only a meta tensor");
}

TEST_F(Meta, SettingAStorageGrowsOnlyAMetaOneAndNeverShrinksIt) {
  const Storage storage = bus.empty({16}, DType::uint8, meta).storage();
  Tensor view = bus.empty({1}, DType::int64, meta).to(far_gpu);
  const Tensor copy = view;
  EXPECT_EQ(view.set_storage(storage, 0, {}, {}).storage().size_bytes(), 16);
  EXPECT_EQ(view.set_storage(storage, 1, {3, 4}, {4, 1}).storage().size_bytes(), 104);
  EXPECT_EQ(view.set_storage(storage, 0, {}, {}).storage().size_bytes(), 104);
  EXPECT_FAILS(view.set_storage(storage, 100, {200}, {-1}), invalid_argument, "outside");
  EXPECT_EQ(storage.size_bytes(), 104);
  EXPECT_EQ(view.device(), far_gpu);
  EXPECT_NE(copy.storage(), storage);

  const Storage real = counting(bus, 16).storage();
  EXPECT_FAILS(view.set_storage(real, 1, {2}, {1}), invalid_argument, "outside its storage of 16 bytes");
  EXPECT_EQ(elements(view.set_storage(real, 1, {1}, {1})), Dims{1});
  EXPECT_EQ(view.device(), Device::cpu());
}

TEST_F(Meta, TheLargestSizeComesWithTheNextValueEvenAnOldOne) {
  const Tensor plan = bus.empty({2}, DType::int64, meta);
  bus.put("plan", plan);
  Child grower = Child::spawn([](Link& /*parent*/) {
    Bus own = connect();
    Tensor view = own.get("plan").tensor();
    own.put("grown", view.set_storage(view.storage(), 1, {3, 4}, {4, 1}));
  });
  ASSERT_EQ(grower.wait(), 0);
  bus.put("small", plan);
  EXPECT_EQ(plan.storage().size_bytes(), 16);
  EXPECT_EQ(bus.get("plan").tensor().storage(), plan.storage());
  EXPECT_EQ(plan.storage().size_bytes(), 104);
}

TEST_F(Meta, TwinsAliasAsTheRealTensorsDoAcrossCalls) {
  MetaConverter converter;
  Dims numbers(12);
  const Tensor mine = wrap(numbers.data(), {3, 4}, DType::int64).with_flags({.parameter = true});
  const Tensor shared = counting(bus, 96);
  const Value twins = converter.convert(Dict{{"tied", Tuple{{mine, mine}}}, {"other", shared}, {"n", 7}});
  const Tensor& twin = twins.at("tied").at(0).tensor();
  const Tensor column = converter.convert(mine.select(1, 2));
  EXPECT_EQ(twin.identity(), twins.at("tied").at(1).tensor().identity());
  EXPECT_EQ(column.storage(), twin.storage());
  EXPECT_EQ(std::tuple(column.device(), column.strides(), column.offset(), column.flags()),
            std::tuple(meta, Dims{4}, 2, mine.flags()));
  EXPECT_EQ(converter.convert(shared.storage()), twins.at("other").tensor().storage());
  EXPECT_NE(converter.convert(shared.storage()), twin.storage());
  EXPECT_EQ(converter.convert(twin).identity(), twin.identity());
  EXPECT_NE(MetaConverter().convert(mine).storage(), twin.storage());
}

TEST_F(Meta, AnEntryGoesTheMomentThatEitherSideDies) {
  MetaConverter converter;
  auto memory = std::make_shared<std::int64_t>();
  const std::weak_ptr<std::int64_t> watched = memory;
  std::optional<Tensor> real = wrap(memory.get(), {}, DType::int64, memory);
  memory.reset();
  converter.convert(*real);
  EXPECT_EQ(converter.size(), 0);
  const Tensor twin = converter.convert(*real);
  EXPECT_EQ(converter.size(), 1);
  real.reset();
  EXPECT_EQ(converter.size(), 0);
  EXPECT_TRUE(watched.expired());
  EXPECT_EQ(twin.storage().size_bytes(), 8);
}

TEST_F(Meta, ThreadsConvertSendAndDropTwinsAtOnce) {
  MetaConverter converter;
  {
    const Tensor real = counting(bus, 64);
    std::vector<std::jthread> threads;
    for (const char* name : {"a", "b", "c"}) {
      threads.emplace_back([&, name] {
        Channel own = bus.channel(name);
        for (int round = 0; round < 300; ++round) {
          const Tensor twin = converter.convert(real);
          own.send(twin);
          EXPECT_EQ(own.recv().tensor().storage(), converter.convert(real).storage());
        }
      });
    }
  }
  EXPECT_EQ(converter.size(), 0);
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Meta, TwinsOfOneLiveStorageAliasAcrossMessages) {
  MetaConverter converter;
  Channel plans = bus.channel("plans");
  std::optional<Tensor> real = counting(bus, 64);
  plans.send(converter.convert(*real));
  plans.send(converter.convert(real->select(0, 1)));
  EXPECT_EQ(plans.recv().tensor().storage().id(), plans.recv().tensor().storage().id());
  real.reset();
  EXPECT_EQ(converter.size(), 0);
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Meta, ATwinGetsItsIdWhenFirstSentAndComesBackAsItself) {
  const Tensor twin = MetaConverter().convert(counting(bus, 16));
  EXPECT_EQ(twin.storage().id(), std::nullopt);
  bus.put("twin", twin, {.copy = Copy::never});
  const Child grower = Child::spawn([](Link& parent) {
    Tensor view = connect().get("twin").tensor();
    connect().put("twin", view.set_storage(view.storage(), 0, {5}, {1}));
    parent.say(view.storage().id().value_or("none"));
  });
  EXPECT_EQ(twin.storage().id(), grower.hear());
  EXPECT_EQ(bus.get("twin").tensor().storage(), twin.storage());
  EXPECT_EQ(twin.storage().size_bytes(), 40);
}

TEST_F(Meta, ADryRunIsForOneThreadNestsAndEndsWithAnException) {
  const auto kind_made = [&] { return bus.zeros({1}, DType::int8).storage().kind(); };
  try {
    const DryRun scope;
    std::ignore = DryRun();
    const Tensor huge = bus.zeros({1 << 20, 1 << 20}, DType::float32, far_gpu);
    const Value plan = List{huge, huge.select(0, 1), bus.copy_from("abc", {3}, DType::int8),
                            bus.empty({5}, DType::int8, meta).storage()};
    EXPECT_THAT(footprint(plan),
                ElementsAre(Pair(Device::cpu(), 3), Pair(meta, 5), Pair(far_gpu, std::uint64_t{4} << 40)));
    EXPECT_EQ(bus.stats().reserved_bytes, 0);
    std::thread([&] { EXPECT_EQ(kind_made(), StorageKind::cpu); }).join();
    bus.get("missing");
  } catch (const Error& missing) {
    EXPECT_EQ(missing.code(), ErrorCode::not_found);
  }
  EXPECT_EQ(kind_made(), StorageKind::cpu);
}

}  // namespace
}  // namespace tensorbus::testing
