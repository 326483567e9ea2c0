#include <dlpack/dlpack.h>

#include <sys/mman.h>
#include <csignal>
#include <cstring>
#include <set>
#include <stdexcept>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Names = BusTest;

Value never_called() {
  ADD_FAILURE() << "a value was made twice";
  return {};
}

TEST_F(Names, AReaderKeepsTheVersionThatItGot) {
  const std::uint64_t first = bus.put("model", counting(bus, 4096, 1), {.metadata = "first"});
  const Versioned old = bus.get_versioned("model");
  EXPECT_GT(bus.put("model", counting(bus, 4096, 2)), first);
  scribble(bus, 4096);
  EXPECT_EQ(old.version, first);
  EXPECT_EQ(old.metadata, "first");
  EXPECT_TRUE(counts_from(old.value.tensor(), 1));
  EXPECT_TRUE(counts_from(bus.get("model").tensor(), 2));
}

TEST_F(Names, APutUnderATagServesThoseWhoAskForThatTag) {
  bus.put("model", 1, {.tag = "a"});
  broker.crash();
  EXPECT_EQ(bus.get_versioned("model").tag, "a");
  EXPECT_EQ(bus.get_or_create("model", never_called, {.tag = "a"}).integer(), 1);
  bus.put("model", 2);
  EXPECT_EQ(bus.get_versioned("model").tag, std::nullopt);
}

TEST_F(Names, VersionsIncreaseAcrossDeletion) {
  const std::uint64_t first = bus.put("model", 1);
  bus.delete_name("model");
  EXPECT_FAILS(bus.get("model"), not_found, "no value named \"model\"");
  EXPECT_FAILS(bus.delete_name("model"), not_found, "model");
  EXPECT_THAT(bus.names(), IsEmpty());
  EXPECT_GT(bus.put("model", 2), first);
}

TEST_F(Names, AGetWaitsForTheNameOrForANewerVersion) {
  EXPECT_FAILS(bus.get("model", 10ms), not_found, "model");
  const WaitingThread first(bus, [&] { EXPECT_EQ(bus.get("model", forever).integer(), 1); });
  const std::uint64_t version = bus.put("model", 1);
  EXPECT_FAILS(bus.get_versioned("model", version, 10ms), timeout, "no version newer than");
  const WaitingThread second(
      bus, [&] { EXPECT_EQ(bus.get_versioned("model", version, forever).value.integer(), 2); });
  bus.put("model", 2);
}

TEST_F(Names, MustBeShortUtf8Text) {
  EXPECT_FAILS(bus.put("", 1), invalid_argument, "1 to 1024 bytes");
  EXPECT_FAILS(bus.get(std::string(1025, 'x')), invalid_argument, "has 1025");
  EXPECT_FAILS(bus.channel("caf\xe9"), invalid_argument, "\"caf\\xe9\" is not UTF-8");
  bus.put("模型/../a b", 1);
  EXPECT_EQ(bus.names().at(0).name, "模型/../a b");
}

TEST_F(Names, ReadonlyTakesASnapshotUnlessItIsSealedAlready) {
  const Tensor original = counting(bus, 3 * mib);
  bus.put("model", List{original, original.slice(0, 5, 9), bus.empty({0}, DType::int8)}, {.readonly = true});
  *original.data<std::int64_t>() = -1;
  const Value sealed = bus.get("model");
  const Storage storage = sealed.at(0).tensor().storage();
  EXPECT_NE(storage.id(), original.storage().id());
  EXPECT_TRUE(storage.readonly());
  EXPECT_EQ(sealed.at(1).tensor().storage(), storage);
  EXPECT_TRUE(counts_from(sealed.at(0).tensor()));
  EXPECT_FAILS(sealed.at(0).tensor().data<std::int64_t>(), permission_denied, "readonly");

  bus.put("alias", sealed, {.readonly = true, .copy = Copy::never});
  EXPECT_EQ(bus.get("alias").at(0).tensor().storage(), storage);
  EXPECT_FAILS(bus.put("other", original, {.readonly = true, .copy = Copy::never}), invalid_argument,
               "not sealed");
  EXPECT_FALSE(bus.share(sealed, Copy::always).at(0).tensor().storage().readonly());
}

TEST_F(Names, APutThatFailsHalfwayLeavesTheOldValueAndNoMemory) {
  bus.put("model", 1);
  const Dims numbers(mib);
  const auto give_up = [](std::uint64_t copied, std::uint64_t total) {
    if (copied > total / 2) throw Error(ErrorCode::closed, "enough");
  };
  EXPECT_FAILS(
      bus.put("model", wrap(numbers.data(), {mib}, DType::int64), {.readonly = true, .on_progress = give_up}),
      closed, "enough");
  EXPECT_EQ(bus.get("model").integer(), 1);
  EXPECT_EQ(bus.stats().reserved_bytes, 0);
}

TEST_F(Names, OfManyCallersOneMakesTheValue) {
  std::vector<Child> callers;
  while (callers.size() < 6) {
    callers.push_back(Child::spawn([](Link& parent) {
      Bus own = connect();
      const auto make = [&] {
        own.channel("makers").send(getpid());
        return counting(own, 4096);
      };
      parent.hear();
      const Tensor model = own.get_or_create("model", make, {.readonly = true}).tensor();
      EXPECT_TRUE(model.storage().readonly() && counts_from(model));
      parent.say(model.storage().id().value());
    }));
  }
  for (const Child& caller : callers) caller.say();
  for (const Child& caller : callers) {
    const std::string id = caller.hear();
    EXPECT_EQ(id, bus.get("model").tensor().storage().id());
  }
  EXPECT_EQ(bus.channel("makers").recv_many(6, no_wait).size(), 1);
}

TEST_F(Names, AWaiterTakesOverFromAMakerThatDiesOrThrows) {
  Child maker = Child::spawn(
      [](Link& parent) { connect().get_or_create("model", [&]() -> Value { parent.say_and_hang(); }); });
  maker.hear();
  EXPECT_FAILS(bus.get_or_create("model", never_called, {.timeout = 10ms}), timeout, "still making");
  const WaitingThread thrower(bus, [&] {
    EXPECT_THROW(bus.get_or_create("model", []() -> Value { throw std::logic_error("no"); }),
                 std::logic_error);
  });
  const WaitingThread heir(bus,
                           [&] { EXPECT_EQ(bus.get_or_create("model", [] { return 3; }).integer(), 3); });
  maker.kill();
  EXPECT_EQ(bus.get("model", patience).integer(), 3);
}

TEST_F(Names, ACallerThatGaveUpOnAStoppedBrokerIsNotTheMaker) {
  broker.stop();
  EXPECT_FAILS(bus.get_or_create("model", never_called, {.timeout = no_wait}), timeout, "may be stopped");
  broker.resume();
  EXPECT_EQ(bus.get_or_create("model", [] { return 1; }, {.timeout = 20s}).integer(), 1);
}

TEST_F(Names, AnotherTagMakesTheValueAnew) {
  EXPECT_EQ(bus.get_or_create("model", [] { return 1; }, {.tag = "v1"}).integer(), 1);
  EXPECT_EQ(bus.get_or_create("model", never_called, {.tag = "v1"}).integer(), 1);
  EXPECT_EQ(bus.get_or_create("model", [] { return 2; }, {.tag = "v2"}).integer(), 2);
  EXPECT_EQ(bus.get_or_create("model", never_called).integer(), 2);
}

TEST_F(Names, AValueThatIsNotNewerThanAskedForIsMadeAnew) {
  const std::uint64_t stale = bus.put("model", 1, {.tag = "v1"});
  const Versioned made = bus.get_or_create_versioned("model", [](PutOptions& /*how*/) { return 2; },
                                                     {.tag = "v1", .newer_than = stale});
  EXPECT_EQ(made.value.integer(), 2);
  EXPECT_GT(made.version, stale);
  EXPECT_EQ(bus.get_or_create("model", never_called, {.tag = "v1", .newer_than = stale}).integer(), 2);
}

TEST_F(Names, WhatIsPutWhileAMakerWorksIsNotOverwritten) {
  const auto make = [&] {
    bus.put("model", "update", {.tag = "v1"});
    return "built";
  };
  EXPECT_EQ(bus.get_or_create("model", make, {.tag = "v1"}).string(), "update");
  EXPECT_EQ(bus.get("model").string(), "update");
  EXPECT_EQ(bus.get_or_create("model", [] { return 2; }, {.tag = "v2", .timeout = no_wait}).integer(), 2);
}

TEST_F(Names, ASnapshotSharesWhatHasNotChangedWhileHalfOfItsSegmentStaysInUse) {
  const auto weights = [&](std::int64_t large, std::int64_t small) {
    return List{counting(bus, 4 * mib, large), counting(bus, mib, small), counting(bus, 64),
                counting(bus, 64)};
  };
  const auto shared_with = [&](const Value& old, const Value& value) {
    const Value sealed = bus.seal(value, {.previous = &old});
    std::set<std::string> ids;
    std::vector<bool> shared;
    for (std::size_t at = 0; at < sealed.list().size(); ++at) {
      const Tensor& tensor = sealed.at(at).tensor();
      EXPECT_EQ(elements(tensor), elements(value.at(at).tensor()));
      EXPECT_TRUE(ids.insert(tensor.storage().id().value()).second);
      shared.push_back(std::ranges::any_of(
          old.list(), [&](const Value& item) { return item.tensor().storage() == tensor.storage(); }));
    }
    return shared;
  };
  const Value first = bus.seal(weights(1, 2));
  EXPECT_THAT(shared_with(first, weights(1, 3)), ElementsAre(true, false, true, true));
  EXPECT_THAT(shared_with(first, weights(3, 2)), ElementsAre(false, false, false, false));
  EXPECT_THAT(shared_with(first, List{first.at(1)}), ElementsAre(false));
  EXPECT_THAT(shared_with(first, List{first.at(0), counting(bus, 4 * mib, 1)}), ElementsAre(true, false));
  const List last_differs = weights(1, 2);
  last_differs[1].tensor().data<std::int64_t>()[mib / 8 - 1] = 0;
  EXPECT_THAT(shared_with(first, last_differs), ElementsAre(true, false, true, true));
}

TEST_F(Names, TheLibrarySavesAndLoadsAName) {
  const TempFolder folder;
  const Tensor tied = counting(bus, 4096);
  bus.put("model", Dict{{"both", List{tied, tied}}, {"eps", 0.5}}, {.tag = "v1"});
  EXPECT_EQ(bus.save("model", folder / "model.safetensors").bytes, 2 * 4096);
  const FileReport report = bus.load("again", folder / "model.safetensors");
  EXPECT_THAT(report.warnings, IsEmpty());
  const Versioned loaded = bus.get_versioned("again");
  EXPECT_EQ(loaded.version, report.version);
  EXPECT_EQ(loaded.tag, "v1");
  EXPECT_TRUE(counts_from(loaded.value.at("both").at(1).tensor()));
  EXPECT_EQ(WeightsFile(folder / "model.safetensors").read_exactly(bus).value.at("eps").real(), 0.5);
  EXPECT_FAILS(bus.save("other", folder / "other"), not_found, "other");
}

TEST_F(Names, AWriteThroughDLPackToAReadonlyTensorIsPrivateAndGoesWithTheLastExport) {
  using Export = std::unique_ptr<DLManagedTensor, void (*)(DLManagedTensor*)>;
  bus.put("name", counting(bus, mib + 8, 5), {.readonly = true});
  const Tensor sealed = bus.get("name").tensor();
  const auto exported = [&] {
    return Export(sealed.to_dlpack(), [](DLManagedTensor* self) { self->deleter(self); });
  };
  const auto numbers = [&](const Export& view) {
    return wrap(view->dl_tensor.data, sealed.shape(), DType::int64);
  };
  {
    const Export first = exported();
    std::memset(first->dl_tensor.data, 0, sealed.size_bytes());
    EXPECT_EQ(numbers(exported()).data<std::int64_t>()[0], 0);
    EXPECT_TRUE(counts_from(sealed, 5));
  }
  EXPECT_TRUE(counts_from(numbers(exported()), 5));
}

}  // namespace
}  // namespace tensorbus::testing
