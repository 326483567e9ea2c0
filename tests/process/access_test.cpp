#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <cstring>

#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

namespace fs = std::filesystem;

constexpr uid_t stranger = 60001;
constexpr gid_t team = 60002;

// What connect() says to a process of this user and these groups.
std::string greeting_for(const Broker& broker, uid_t user, gid_t group, gid_t other_group) {
  broker.make_current();
  const Child client = Child::spawn([](Link& parent) {
    const auto next = [&] { return static_cast<uid_t>(parent.hear_number()); };
    const uid_t own_user = next();
    become(own_user, {next(), next()});
    try {
      Bus bus = connect();
      bus.put("name", counting(bus, 64));
      parent.say("welcome");
    } catch (const Error& failure) {
      parent.say(failure.code() == ErrorCode::permission_denied ? failure.what() : "the wrong error");
    }
  });
  for (const uid_t number : {user, group, other_group}) client.say(number);
  return client.hear();
}

class OtherUsers : public ::testing::Test {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "only root can run clients as other users";
  }
};

TEST_F(OtherUsers, OnlyTheBrokersUserAndRootMayConnect) {
  const Broker broker({.descriptor_limit = 256});  // As nobody.
  EXPECT_EQ(greeting_for(broker, nobody, nobody, nobody), "welcome");
  EXPECT_EQ(greeting_for(broker, 0, 0, 0), "welcome");
  EXPECT_THAT(greeting_for(broker, stranger, nobody, nobody), HasSubstr("Permission denied"));
  fs::permissions(broker.socket(), fs::perms::all);
  EXPECT_THAT(greeting_for(broker, stranger, nobody, nobody), HasSubstr("may not use the broker"));
}

TEST_F(OtherUsers, MembersOfTheNamedGroupMayConnect) {
  const Broker broker({.arguments = {"--group", std::to_string(team)}});
  EXPECT_EQ(greeting_for(broker, stranger, team, stranger), "welcome");
  EXPECT_EQ(greeting_for(broker, stranger, stranger, team), "welcome");
  EXPECT_TRUE(counts_from(broker.connect().get("name").tensor()));
  EXPECT_THAT(greeting_for(broker, stranger, stranger, stranger), HasSubstr("Permission denied"));
  fs::permissions(broker.socket(), fs::perms::all);
  EXPECT_THAT(greeting_for(broker, stranger, stranger, stranger), HasSubstr("may not use the broker"));
}

using Access = BusTest;

TEST_F(Access, TheKernelRefusesEveryWriteToAReadonlyName) {
  const Dims numbers{0, 1, 2};
  bus.put("model", wrap(numbers.data(), {3}, DType::int64), {.readonly = true});
  int checked = 0;
  for (const auto& entry : fs::directory_iterator("/proc/" + std::to_string(broker.pid()) + "/fd")) {
    if (!read_symlink(entry).native().starts_with("/memfd:tensorbus")) continue;
    const base::Fd file(open(entry.path().c_str(), O_RDWR | O_CLOEXEC));
    ASSERT_TRUE(file);
    EXPECT_EQ(write(file.get(), "x", 1), -1);
    EXPECT_EQ(mmap(nullptr, 4096, PROT_WRITE, MAP_SHARED, file.get(), 0), MAP_FAILED);
    EXPECT_EQ(ftruncate(file.get(), 0), -1);
    EXPECT_EQ(fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096), -1);
    ++checked;
  }
  EXPECT_EQ(checked, 1);
  EXPECT_TRUE(counts_from(bus.get("model").tensor()));
}

TEST_F(Access, TheBrokerHasNoNetworkSocket) {
  const std::string proc = "/proc/" + std::to_string(broker.pid());
  const std::string unix_sockets = read_file(proc + "/net/unix");
  for (const auto& entry : fs::directory_iterator(proc + "/fd")) {
    const std::string target = read_symlink(entry);
    if (!target.starts_with("socket:[") || std::stoi(entry.path().filename()) <= STDERR_FILENO) continue;
    EXPECT_THAT(unix_sockets, HasSubstr(" " + std::to_string(std::stoull(target.substr(8)))));
  }
  EXPECT_EQ(fs::status(broker.socket()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

}  // namespace
}  // namespace tensorbus::testing
