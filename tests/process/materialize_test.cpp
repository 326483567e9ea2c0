#include "proto/bundle.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

class Materialize : public BusTest {
 protected:
  Materialize() : BusTest({.arguments = {"--quota=64MiB"}}) {}

  Tensor plan_for(std::int64_t bytes) { return bus.empty({bytes / 8}, DType::int64, Device::meta()); }

  // Gets the name "plan", and asks to bind its one storage.
  static wire::Request claim_plan(RawClient& client) {
    wire::Request request;
    request.mutable_get()->set_name("plan");
    const std::string table = client.call(request).bundles().at(0).storages();
    request.mutable_bind()->set_storages(table);
    request.mutable_bind()->add_device_high(0);
    request.mutable_bind()->add_device_low(0);
    EXPECT_EQ(client.call(request).bundles().at(0).storages(), table);
    return request;
  }
};

TEST_F(Materialize, ItGivesZerosWithTheSameStructureAndLeavesRealTensorsAlone) {
  scribble(bus, 4096);
  const Tensor plan = plan_for(4096).to(Device::cpu()).with_flags({.parameter = true});
  std::int64_t number = 0;
  const Tensor mine = wrap(&number, {}, DType::int64);
  const Value real = bus.materialize(Dict{{"tied", List{plan, plan}},
                                          {"tail", plan.slice(0, 500, std::nullopt, 4)},
                                          {"bare", plan.storage()},
                                          {"other", plan_for(4096)},
                                          {"nothing", plan_for(0)},
                                          {"mine", mine}});
  const Tensor& whole = real.at("tied").at(0).tensor();
  EXPECT_EQ(elements(whole), Dims(512, 0));
  EXPECT_EQ(whole.identity(), real.at("tied").at(1).tensor().identity());
  EXPECT_TRUE(whole.flags().parameter && !whole.stands_for());
  whole.data<std::int64_t>()[504] = 7;
  EXPECT_EQ(elements(real.at("tail").tensor()), Dims({0, 7, 0}));
  EXPECT_EQ(real.at("bare").storage(), whole.storage());
  EXPECT_NE(real.at("other").tensor().storage(), whole.storage());
  EXPECT_EQ(real.at("nothing").tensor().device(), Device::cpu());
  EXPECT_EQ(real.at("mine").tensor().identity(), mine.identity());
}

TEST_F(Materialize, ProcessesThatRaceGetOneMemoryThoughTheQuotaHasRoomForItOnlyOnce) {
  List plan;
  while (plan.size() < 10) plan.emplace_back(plan_for(4 * mib));
  bus.put("plan", plan);
  std::vector<Child> workers;
  while (workers.size() < 6) {
    workers.push_back(Child::spawn([](Link& parent) {
      Bus own = connect();
      const Value mine = own.get("plan");
      parent.say();
      const std::int64_t index = own.get("go", forever).integer() + parent.hear_number();
      const Value real = own.materialize(mine);
      for (const Value& part : real.list()) part.tensor().data<std::int64_t>()[index] = index + 1;
    }));
    workers.back().hear();
    workers.back().say(std::ssize(workers) - 1);
  }
  bus.put("go", 0);
  for (Child& worker : workers) EXPECT_EQ(worker.wait(), 0);
  const Value real = bus.materialize(plan);
  for (const Value& part : real.list())
    EXPECT_EQ(elements(part.tensor().slice(0, 0, 7)), Dims({1, 2, 3, 4, 5, 6, 0}));
}

TEST_F(Materialize, ABindingLastsExactlyAsLongAsItsMetaStorage) {
  std::optional<Tensor> plan = MetaConverter().convert(counting(bus, mib));
  bus.materialize(*plan).tensor().data<std::int64_t>()[0] = 7;
  scribble(bus, mib);
  EXPECT_EQ(bus.materialize(*plan).tensor().data<std::int64_t>()[0], 7);
  EXPECT_THAT(bus.stats().largest_holders,
              ::testing::Contains(::testing::Field(&Holder::description, "materialized meta storages")));
  std::optional<Tensor> real = bus.materialize(*plan).tensor();
  plan.reset();
  EXPECT_TRUE(storages_become(1));
  scribble(bus, mib);
  EXPECT_EQ(real->data<std::int64_t>()[0], 7);
  real.reset();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(Materialize, ItIsAllOrNothingWhenTheQuotaRunsOut) {
  const Tensor hog = bus.empty({40 * mib}, DType::uint8);
  Tensor small = plan_for(mib);
  EXPECT_FAILS(bus.materialize(List{small, plan_for(40 * mib)}), out_of_memory, "in use");
  EXPECT_FAILS(bus.materialize(List{small, plan_for(mib * mib)}), out_of_memory, "the whole quota is 64 MiB");
  EXPECT_EQ(bus.stats().live_bytes, 0);
  small.set_storage(small.storage(), 0, {mib}, {1});
  EXPECT_EQ(bus.materialize(small).tensor().storage().size_bytes(), 8 * mib);
}

TEST_F(Materialize, ABindingHasTheLargestSizeReportedAndNeverChanges) {
  Tensor plan = plan_for(16);
  bus.put("plan", plan);
  Child grower = Child::spawn([](Link& /*parent*/) {
    Tensor view = connect().get("plan").tensor();
    connect().put("plan", view.set_storage(view.storage(), 0, {4}, {1}));
  });
  ASSERT_EQ(grower.wait(), 0);
  EXPECT_EQ(bus.materialize(plan).tensor().storage().size_bytes(), 32);
  plan.set_storage(plan.storage(), 0, {5}, {1});
  EXPECT_FAILS(bus.materialize(List{plan_for(8), plan}), invalid_argument,
               "40 bytes on cpu: it is bound to 32");
  EXPECT_EQ(bus.stats().live_bytes, 32);
}

TEST_F(Materialize, TheDeviceMustBeOneThatThereIs) {
  const Tensor plan = plan_for(8).to(Device::cuda(42));
  const Value disputed = List{plan, plan.standing_for(Device::cpu())};
  EXPECT_FAILS(bus.materialize(plan), unavailable, "cuda:42");
  EXPECT_FAILS(bus.materialize(plan, Device::meta()), invalid_argument, "meta");
  EXPECT_FAILS(bus.materialize(disputed), invalid_argument, "different devices");
  EXPECT_EQ(bus.materialize(disputed, Device::cpu()).at(0).tensor().device(), Device::cpu());
}

TEST_F(Materialize, AClaimantThatDiesOrFallsSilentIsPassedOver) {
  for (const bool dies : {true, false}) {
    const Tensor plan = plan_for(8);
    bus.put("plan", plan);
    std::optional<RawClient> claimant(std::in_place, broker.socket());
    wire::Request request = claim_plan(*claimant);
    std::optional<Tensor> real;
    {
      const WaitingThread waiter(bus, [&] { real = bus.materialize(plan).tensor(); });
      if (dies) claimant.reset();
    }
    EXPECT_EQ(elements(real.value()), Dims{0});
    if (dies) continue;
    proto::append_storage(*request.mutable_bind()->mutable_offers(),
                          {{1, 1}, StorageKind::cpu, 8, claimant->add_segment()});
    const wire::Reply late = claimant->call(request);
    EXPECT_NE(proto::read_storages(late.bundles().at(0).storages()).at(0).id, proto::StorageId({1, 1}));
  }
}

TEST_F(Materialize, TheBrokerChecksWhatIsOffered) {
  bus.put("plan", plan_for(64));
  RawClient client(broker.socket());
  const wire::Request claim = claim_plan(client);
  const auto offering = [&](const proto::StorageSpec& offer) {
    wire::Request request = claim;
    proto::append_storage(*request.mutable_bind()->mutable_offers(), offer);
    return request;
  };
  EXPECT_THAT(client.call(offering({{1, 1}, StorageKind::meta, 64})).failure().message(),
              HasSubstr("a real one"));
  EXPECT_THAT(client.call(offering({{1, 2}, StorageKind::cpu, 8, client.add_segment()})).failure().message(),
              HasSubstr("8 bytes"));
  wire::Request uneven = claim;
  uneven.mutable_bind()->clear_device_low();
  client.try_post(uneven);
  EXPECT_THAT(client.farewell(), HasSubstr("differ in length"));
}

}  // namespace
}  // namespace tensorbus::testing
