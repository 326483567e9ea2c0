#include <fstream>
#include <random>
#include <sstream>

#include <gmock/gmock.h>

#include "base/errors.h"
#include "daemon/journal/format.h"
#include "tests/fuzz/life.h"
#include "tests/fuzz/rig.h"

namespace tensorbus::testing {
namespace {

std::string random_script(std::mt19937& random) {
  std::string script(600, '\0');
  for (char& byte : script) byte = static_cast<char>(random());
  return script;
}

TEST(Succession, OnAnyHistoryAnUpgradeChangesNothingACrashKeepsTheNamesAndNothingLeaks) {
  std::mt19937 random(1);
  for (int history = 0; history < 300; ++history)
    ASSERT_NO_THROW(fuzz::play(random_script(random))) << history;
}

TEST(Succession, AChannelThatANewcomerMadeStillTakesTheCapacityOfAHandleFromBeforeACrash) {
  fuzz::Life life;
  const core::PeerId peer = life.connect();
  life.registry.introduce(peer, "a client");
  life.registry.channels().open_channel({peer, 1}, "jobs", std::nullopt);
  fuzz::Life upgraded;
  upgraded.restore(life.save(), true);
  EXPECT_EQ(upgraded.registry.channels().open_channel({peer, 2}, "jobs", 3, 0, true).capacity, 3);
}

TEST(Journal, OneThatACrashHasCutShortAnywhereStillOpens) {
  std::mt19937 random(2);
  const std::string journal = fuzz::play(random_script(random));
  for (std::size_t length = journal::journal_header().size(); length <= journal.size(); ++length)
    ASSERT_TRUE(fuzz::can_restore(journal.substr(0, length), false)) << length;
}

// Release 0.2 wrote the file for an upgrade. It must never be written anew.
TEST(Journal, Version1StillOpens) {
  using ::testing::ElementsAre;
  using ::testing::Field;
  using ::testing::Property;
  std::ostringstream file;
  file << std::ifstream(MODEL_FOLDER "/journal-1.bin", std::ios::binary).rdbuf();
  const auto names =
      ElementsAre(Field(&core::Names::Info::version, 6), Field(&core::Names::Info::version, 5));

  fuzz::Life upgraded;
  upgraded.restore(file.str(), true);
  EXPECT_THAT(upgraded.registry.names().list(), names);
  const wire::Stats totals = server::totals_of(upgraded.registry);
  EXPECT_EQ(std::tuple(totals.storages(), totals.segments(), totals.tickets(), totals.live_bytes()),
            std::tuple(17U, 9U, 1U, 128U));
  EXPECT_THAT(server::activity_of(upgraded.broker).routes(),
              ElementsAre(Property(&wire::RouteInfo::depth, 4), Property(&wire::RouteInfo::depth, 0)));
  EXPECT_EQ(std::tuple(upgraded.sessions.size(), upgraded.ghosts.size(), upgraded.lineage.crashes),
            std::tuple(3U, 1U, 1U));

  fuzz::Life crashed;
  crashed.restore(file.str(), false);
  EXPECT_THAT(crashed.registry.names().list(), names);
  EXPECT_EQ(crashed.describe_names(), upgraded.describe_names());
  EXPECT_EQ(std::tuple(crashed.sessions.size(), crashed.ghosts.size(), crashed.lineage.crashes),
            std::tuple(0U, 4U, 2U));
}

TEST(Journal, ALaterVersionIsRefusedByNumber) {
  EXPECT_EQ(journal::journal_header(), std::string("tensorbus journal\n\2\0\0\0", 22));
  try {
    journal::read_snapshot(std::string("tensorbus journal\n\3\0\0\0", 22));
    ADD_FAILURE() << "it was read";
  } catch (const Error& refusal) {
    EXPECT_STREQ(refusal.what(), "the journal is of version 3, and this tensorbusd reads up to version 2");
  }
}

}  // namespace
}  // namespace tensorbus::testing
