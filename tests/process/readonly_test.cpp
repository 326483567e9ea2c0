// Readonly storages: those that are filled where they lie, and private pages over any.
#include <dlpack/dlpack.h>

#include <cstring>
#include <deque>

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

using PagesOfOwn = BusTest;

TEST_F(PagesOfOwn, StartAsStoredAndKeepTheirWritesToThemselvesHoweverManyThereAre) {
  for (const std::int64_t bytes : {std::int64_t{24}, std::int64_t{3 * mib + 8}}) {
    const Tensor sealed = bus.seal(List{counting(bus, 40), counting(bus, bytes)}).at(1).tensor();
    const auto numbers = [&](const PrivatePages& pages) {
      return wrap(pages.data(), sealed.shape(), DType::int64);
    };
    // The second round gets the pages that the first has written.
    for (int round = 0; round < 2; ++round) {
      std::deque<PrivatePages> all;
      for (int user = 0; user < 40; ++user) {
        const PrivatePages& own = all.emplace_back(sealed.storage());
        ASSERT_TRUE(counts_from(numbers(own), 0));
        std::memset(own.data(), user + 1, sealed.size_bytes());
      }
      for (std::size_t user = 0; user < all.size(); ++user)
        EXPECT_EQ(all[user].data()[bytes - 1], static_cast<std::byte>(user + 1));
    }
    EXPECT_TRUE(counts_from(sealed, 0));
  }
}

TEST_F(PagesOfOwn, AreWrittenJustWhereAByteDiffers) {
  const Value sealed = bus.seal(List{counting(bus, 20 * mib + 8), counting(bus, 8)});
  const PrivatePages large(sealed.at(0).tensor().storage());
  const PrivatePages neighbour(sealed.at(1).tensor().storage());
  const std::uint64_t size = large.storage().size_bytes();
  neighbour.data()[0] = std::byte{9};
  std::memset(large.data(), 0, 8);
  EXPECT_FALSE(large.is_written(0, size));
  EXPECT_TRUE(neighbour.is_written(0, 8));
  for (const std::uint64_t place :
       {std::uint64_t{0}, std::uint64_t{4096}, std::uint64_t{9 * mib - 1}, size - 1}) {
    large.data()[place] ^= std::byte{1};
    EXPECT_TRUE(large.is_written(0, size)) << place;
    EXPECT_FALSE(large.is_written(0, place) || large.is_written(place + 1, size - place - 1)) << place;
    large.data()[place] ^= std::byte{1};
  }
  EXPECT_FAILS(large.is_written(1, size), invalid_argument, "not in a storage");
}

TEST_F(PagesOfOwn, ServeAnExportOfTheirStorageAlone) {
  const Tensor sealed = bus.seal(counting(bus, 64)).tensor();
  const auto pages = std::make_shared<const PrivatePages>(sealed.storage());
  DLManagedTensor* exported = sealed.slice(0, 2, 4).to_dlpack(pages);
  EXPECT_EQ(exported->dl_tensor.data, pages->data() + 16);
  exported->deleter(exported);
  EXPECT_FAILS(bus.seal(counting(bus, 64)).tensor().to_dlpack(pages), invalid_argument, "another storage");
  EXPECT_FAILS(PrivatePages(counting(bus, 64).storage()), invalid_argument, "readonly");
}

TEST_F(PagesOfOwn, PassAForkAndOutlastTheBroker) {
  const Tensor sealed = bus.seal(counting(bus, mib)).tensor();
  const PrivatePages written(sealed.storage());
  written.data()[mib / 2] = std::byte{1};
  broker.kill();
  Child child = Child::fork([&](Link& /*parent*/) {
    EXPECT_TRUE(written.is_written(0, mib));
    EXPECT_FALSE(PrivatePages(sealed.storage()).is_written(0, mib));
  });
  EXPECT_EQ(child.wait(), 0);
}

}  // namespace
}  // namespace tensorbus::testing
