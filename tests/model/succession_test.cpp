#include <fstream>
#include <random>
#include <sstream>

#include <gmock/gmock.h>

#include "base/errors.h"
#include "daemon/journal/format.h"
#include "daemon/journal/version1.h"
#include "daemon/journal/version1.pb.h"
#include "tests/fuzz/life.h"
#include "tests/fuzz/rig.h"

namespace tensorbus::testing {
namespace {

std::string random_script(std::mt19937& random) {
  std::string script(600, '\0');
  for (char& byte : script) byte = static_cast<char>(random());
  return script;
}

std::string stored_journal(const std::string& name) {
  std::ostringstream file;
  file << std::ifstream(MODEL_FOLDER "/" + name, std::ios::binary).rdbuf();
  return file.str();
}

class Succession : public ::testing::TestWithParam<std::uint32_t> {};

TEST_P(Succession, OnAnyHistoryTheJournalHasEverythingARestartChangesNothingAndNothingLeaks) {
  std::mt19937 random(GetParam());
  for (int history = 0; history < 100; ++history)
    ASSERT_NO_THROW(fuzz::play(random_script(random))) << history;
}

INSTANTIATE_TEST_SUITE_P(Seeds, Succession, ::testing::Values(1U, 2U, 3U));

// Release 0.2 wrote the file for an upgrade. It must never be written anew.
TEST(Journal, Version1StillOpens) {
  using ::testing::ElementsAre;
  using ::testing::Field;
  using ::testing::Property;
  const auto restore = [](fuzz::Life& life, bool is_upgrade) {
    life.restore(journal::read_version1(stored_journal("journal-1.bin"), is_upgrade,
                                        [](const std::string& /*name*/) { return proto::piece_bytes; }));
    life.resume();
  };
  const auto count_sessions = [](fuzz::Life& life, bool expelled) {
    return std::ranges::count(life.broker.sessions.all(), expelled,
                              [](const auto& entry) { return entry.second.expelled; });
  };
  const auto names =
      ElementsAre(Field(&core::Names::Info::version, 6), Field(&core::Names::Info::version, 5));

  fuzz::Life upgraded;
  restore(upgraded, true);
  EXPECT_THAT(upgraded.registry.names().list(), names);
  const wire::Stats totals = server::totals_of(upgraded.registry);
  // A client from before that broker's crash holds all of the two segments that it used.
  EXPECT_EQ(std::tuple(totals.storages(), totals.segments(), totals.tickets(), totals.live_bytes()),
            std::tuple(17U + 2, 9U, 1U, 128U + proto::piece_bytes));
  EXPECT_THAT(server::activity_of(upgraded.broker).routes(),
              ElementsAre(Property(&wire::RouteInfo::depth, 4), Property(&wire::RouteInfo::depth, 0)));
  EXPECT_EQ(
      std::tuple(count_sessions(upgraded, false), count_sessions(upgraded, true), upgraded.broker.crashes),
      std::tuple(3, 1, 1U));

  fuzz::Life crashed;
  restore(crashed, false);
  EXPECT_THAT(crashed.registry.names().list(), names);
  EXPECT_EQ(crashed.describe_names(), upgraded.describe_names());
  EXPECT_EQ(std::tuple(count_sessions(crashed, false), count_sessions(crashed, true)), std::tuple(0, 4));
}

TEST(Journal, AFinishedChannelWhoseValuesVersion1HasLostSaysSo) {
  journal::v1::Record record;
  record.mutable_end()->set_name("jobs");
  record.mutable_end()->set_serial(1);
  record.mutable_end()->set_state(static_cast<std::uint32_t>(core::ChannelState::finished));
  record.mutable_end()->set_capacity(4);
  const auto length = static_cast<std::uint32_t>(record.ByteSizeLong());
  const std::string journal = std::string("tensorbus journal\n\1\0\0\0", 22) +
                              std::string(reinterpret_cast<const char*>(&length), sizeof length) +
                              record.SerializeAsString();
  const journal::Contents contents = journal::read_version1(journal, false, nullptr);
  ASSERT_EQ(contents.core.routes.size(), 1);
  EXPECT_TRUE(contents.core.routes.begin()->second.has_untold_loss);
}

TEST(Journal, Version1ThatACrashHasCutShortAnywhereStillOpens) {
  const std::string journal = stored_journal("journal-1.bin");
  for (std::size_t length = journal::journal_header().size(); length <= journal.size(); ++length)
    ASSERT_TRUE(fuzz::can_restore_version1(journal.substr(0, length), false)) << length;
}

// The file has the records of one tape. It must never be written anew.
TEST(Journal, Version2StillOpens) {
  using ::testing::ElementsAre;
  using ::testing::Field;
  using ::testing::Property;
  fuzz::Life life;
  life.restore(journal::read_contents(stored_journal("journal-2.bin")));
  life.resume();
  const wire::Stats totals = server::totals_of(life.registry);
  EXPECT_EQ(std::tuple(totals.storages(), totals.segments(), totals.tickets(), totals.live_bytes()),
            std::tuple(21U, 11U, 3U, 448U));
  EXPECT_THAT(life.registry.names().list(),
              ElementsAre(Field(&core::Names::Info::version, 6), Field(&core::Names::Info::version, 7)));
  EXPECT_THAT(server::activity_of(life.broker).routes(),
              ElementsAre(Property(&wire::RouteInfo::depth, 8), Property(&wire::RouteInfo::depth, 4)));
  EXPECT_EQ(life.broker.sessions.all().size(), 3);

  using journal::Head;
  EXPECT_THAT(
      (std::array{offsetof(Head, commit), offsetof(Head, peer_in_hand), offsetof(Head, request_in_hand),
                  offsetof(Head, transfer.peer), offsetof(Head, transfer.is_write),
                  offsetof(Head, transfer.start), offsetof(Head, transfer.message)}),
      ElementsAre(24, 32, 40, 48, 56, 64, 72));
}

TEST(Journal, ALaterVersionIsRefusedByNumber) {
  EXPECT_EQ(journal::journal_header(), std::string("tensorbus journal\n\2\0\0\0", 22));
  try {
    journal::version_of(std::string("tensorbus journal\n\3\0\0\0", 22));
    ADD_FAILURE() << "it was read";
  } catch (const Error& refusal) {
    EXPECT_STREQ(refusal.what(), "the journal is of version 3, and this tensorbusd reads up to version 2");
  }
}

}  // namespace
}  // namespace tensorbus::testing
