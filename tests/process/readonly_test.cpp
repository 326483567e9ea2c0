// Readonly storages that are filled where they lie.
#include <cstring>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Places = std::vector<Tensor>;

class MakeReadonly : public BusTest {
 protected:
  MakeReadonly() : BusTest({.arguments = {"--quota=32MiB"}}) {}

  bool everything_goes() {
    return eventually([&] { return bus.stats().reserved_bytes == 0; });
  }
};

void write(const Tensor& place, std::string_view text) {
  std::memcpy(place.data(), text.data(), text.size());
}

std::string text_of(const Storage& storage) {
  const Tensor all(storage, DType::uint8, {static_cast<std::int64_t>(storage.size_bytes())}, {1}, 0);
  std::string text(storage.size_bytes(), '?');
  all.copy_to(text.data());
  return text;
}

TEST_F(MakeReadonly, GivesStoragesThatANameTakesWithNoCopy) {
  const std::vector<Storage> made = bus.make_readonly({3, 0, 2}, [](const Places& places) {
    write(places.at(0), "ab");
    write(places.at(2), "cd");
  });
  EXPECT_THAT((std::vector{text_of(made.at(0)), text_of(made.at(1)), text_of(made.at(2))}),
              ElementsAre(std::string("ab\0", 3), "", "cd"));
  EXPECT_TRUE(made[0].readonly());
  bus.put("name", made[2], {.readonly = true, .copy = Copy::never});
  EXPECT_EQ(text_of(broker.connect().get("name").storage()), "cd");
  EXPECT_THAT(bus.make_readonly({}, [](const Places& places) { EXPECT_THAT(places, IsEmpty()); }), IsEmpty());
}

TEST_F(MakeReadonly, ATensorThatIsKeptCannotChangeTheStorage) {
  Places kept;
  const std::vector<Storage> made = bus.make_readonly({4}, [&](const Places& places) {
    kept = places;
    write(kept[0], "good");
  });
  write(kept[0], "evil");
  EXPECT_EQ(text_of(made[0]), "good");
}

TEST_F(MakeReadonly, AFailureLeavesNothing) {
  const auto never = [](const Places&) { ADD_FAILURE() << "there was no room to fill"; };
  EXPECT_FAILS(bus.make_readonly({33 * mib}, never), out_of_memory, "quota");
  EXPECT_THROW(bus.make_readonly({UINT64_MAX, 4096, UINT64_MAX}, never), Error);
  EXPECT_FAILS(bus.make_readonly({mib}, [&](const Places&) { bus.get("absent"); }), not_found, "absent");
  EXPECT_TRUE(everything_goes());
}

TEST_F(MakeReadonly, FillsOnceThoughTheBrokerCrashesMeanwhile) {
  for (const bool notices : {false, true}) {
    int fills = 0;
    const std::vector<Storage> made = bus.make_readonly({4}, [&](const Places& places) {
      ++fills;
      broker.crash();
      if (notices) bus.put("other", 1);
      write(places[0], "kept");
    });
    bus.put("name", made[0], {.copy = Copy::never});
    EXPECT_EQ(fills, 1);
    EXPECT_EQ(text_of(broker.connect().get("name").storage()), "kept");
    bus.delete_name("name");
  }
  EXPECT_TRUE(everything_goes());
}

}  // namespace
}  // namespace tensorbus::testing
