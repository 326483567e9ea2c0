#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <csignal>
#include <set>

#include "base/unix_socket.h"
#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

namespace fs = std::filesystem;

// The default broker of a home that is this test's own.
class DefaultBroker : public ::testing::Test {
 protected:
  DefaultBroker() {
    set_environment("XDG_RUNTIME_DIR", home.path());
    set_environment("TMPDIR", home.path());
    set_environment("TENSORBUS_SOCKET", std::nullopt);
  }

  ~DefaultBroker() override {
    for (const auto& entry : fs::recursive_directory_iterator(home.path())) {
      if (entry.is_socket()) end_broker_at(entry, SIGKILL);
    }
    set_environment("TENSORBUS_SOCKET", home / "none.sock");
    set_environment("SLURM_JOB_ID", std::nullopt);
    set_environment("TMPDIR", std::nullopt);
  }

  static void end_broker_at(const fs::path& path, int signal) {
    ucred peer{};
    socklen_t size = sizeof peer;
    if (getsockopt(base::connect_if_listening(path).get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
      return;
    const base::Fd process(static_cast<int>(syscall(SYS_pidfd_open, peer.pid, 0)));
    kill(peer.pid, signal);
    await_readable(process.get(), "the broker to end");
  }

  TempFolder home;
  fs::path socket = home / "tensorbus/bus.sock";
};

TEST_F(DefaultBroker, StartsOnceThoughSixteenProcessesRace) {
  std::vector<Child> racers;
  while (racers.size() < 16) {
    racers.push_back(Child::spawn([](Link& parent) {
      parent.say();
      parent.hear();
      connect().put(std::to_string(getpid()), 1);
      EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "the broker is this process's child";
    }));
  }
  for (const Child& racer : racers) racer.hear();
  for (const Child& racer : racers) racer.say();
  for (Child& racer : racers) EXPECT_EQ(racer.wait(), 0);
  EXPECT_EQ(connect(socket).names().size(), 16);
  EXPECT_EQ(fs::status(socket.parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_THAT(read_file(socket.native() + ".log"), IsEmpty());
}

TEST_F(DefaultBroker, StartsAgainOverAStaleSocket) {
  connect().put("name", 1);
  end_broker_at(socket, SIGKILL);
  ASSERT_TRUE(fs::is_socket(socket));
  EXPECT_THAT(connect().names(), IsEmpty());
}

TEST_F(DefaultBroker, KeepsNoDescriptorOfTheProcessThatStartedIt) {
  Child starter = Child::spawn([](Link& /*parent*/) { connect().put("name", 1); });
  EXPECT_EQ(starter.wait(), 0);
  EXPECT_THAT([&] { starter.hear(); },
              ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("ended before")));
  EXPECT_EQ(connect().get("name").integer(), 1);
}

TEST_F(DefaultBroker, IsAnotherForEachSlurmJobAndOutsideTheFolderThatALogoutRemoves) {
  connect().put("name", 1);
  set_environment("SLURM_JOB_ID", "4312");
  EXPECT_THAT(connect().names(), IsEmpty());
  EXPECT_TRUE(fs::is_socket(home / ("tensorbus-" + std::to_string(geteuid())) / "job-4312.sock"));
  set_environment("SLURM_JOB_ID", "../x");
  EXPECT_FAILS(connect(), invalid_argument, "no job id");
}

TEST_F(DefaultBroker, DoesWithoutARuntimeFolder) {
  set_environment("XDG_RUNTIME_DIR", home / "of another machine");
  connect();
  EXPECT_TRUE(fs::is_socket(home / ("tensorbus-" + std::to_string(geteuid())) / "bus.sock"));
}

TEST_F(DefaultBroker, WorksInAFolderWithALongPath) {
  const fs::path deep = home / std::string(200, 'x');
  create_directory(deep);
  set_environment("XDG_RUNTIME_DIR", std::nullopt);
  set_environment("TMPDIR", deep);
  Bus bus = connect();
  bus.put("name", 1);
  EXPECT_EQ(bus.socket_path().parent_path().parent_path(), deep);
  EXPECT_EQ(Child::spawn([](Link& /*parent*/) { EXPECT_EQ(connect().get("name").integer(), 1); }).wait(), 0);
}

TEST_F(DefaultBroker, RefusesAFolderThatOthersCanEnter) {
  create_directory(socket.parent_path());
  permissions(socket.parent_path(), fs::perms::all);
  EXPECT_FAILS(connect(), permission_denied, "only this user can enter");
}

TEST_F(DefaultBroker, SaysWhyItCannotStart) {
  write_file(socket, "someone's notes");
  permissions(socket.parent_path(), fs::perms::owner_all);
  EXPECT_FAILS(connect(), broker_lost, "exists, and is not a socket");
  EXPECT_EQ(read_file(socket), "someone's notes");
}

TEST_F(DefaultBroker, IsNotStartedAtANamedSocket) {
  set_environment("TENSORBUS_SOCKET", home / "named.sock");
  EXPECT_FAILS(connect(), broker_lost, "no broker listens at");
  EXPECT_FAILS(connect(home / std::string(200, 'x')), invalid_argument, "1 to 107 bytes");
  EXPECT_TRUE(fs::is_empty(home.path()));
}

TEST(Daemon, ExitsWhenIdleButNotWhileItKeepsAnything) {
  Broker broker({.arguments = {"--idle-exit=1"}});
  // It has no client for longer than its limit, and leaves only when the ticket has expired too.
  const auto start = std::chrono::steady_clock::now();
  broker.connect().ticket(1, {.ttl = 2s});
  EXPECT_EQ(broker.keeper().wait(), 0);
  EXPECT_GE(std::chrono::steady_clock::now() - start, 3s);
  EXPECT_FALSE(exists(broker.socket()));
}

TEST(Daemon, ThatHasLostItsSocketServesItsClientsAndEndsWithTheLast) {
  Broker first;
  std::optional<Process> second;
  const std::uint64_t id = first.connect().broker_id();
  {
    Bus bus = first.connect();
    bus.put("name", 1);
    for (const auto& entry : fs::directory_iterator(first.socket().parent_path())) fs::remove(entry);
    second.emplace(
        std::vector<std::string>{program("tensorbusd"), "--log-level=off", "--socket", first.socket()});
    ASSERT_TRUE(eventually([&] { return static_cast<bool>(base::connect_if_listening(first.socket())); }));
    first.crash();
    EXPECT_EQ(connect(first.socket(), id).get("name").integer(), 1);
  }
  EXPECT_EQ(first.keeper().wait(), 0);
  EXPECT_THAT(connect(first.socket()).names(), IsEmpty());
  EXPECT_FAILS(connect(first.socket(), id), broker_lost, "another listens there");
}

TEST(Daemon, LeavesARunningBrokerAlone) {
  const Broker first;
  for (const bool lock_file_removed : {false, true}) {
    if (lock_file_removed) fs::remove(first.socket().native() + ".lock");
    const Outcome second = run({program("tensorbusd"), "--socket", first.socket()});
    EXPECT_EQ(second.status, 3);
    EXPECT_THAT(second.err, HasSubstr("already running"));
    EXPECT_NO_THROW(first.connect().stats());
  }
}

TEST(Daemon, RefusesBadOptionsByName) {
  const TempFolder folder;
  for (const std::string option :
       {"--quota=lots", "--quota=0", "--quota=-1", "--group=no such group", "--log-level=loud"}) {
    const Outcome outcome = run({program("tensorbusd"), "--socket", folder / "bus.sock", option});
    EXPECT_EQ(outcome.status, 2) << option;
    EXPECT_THAT(outcome.err, HasSubstr(option.substr(2, 5)));
  }
}

}  // namespace
}  // namespace tensorbus::testing
