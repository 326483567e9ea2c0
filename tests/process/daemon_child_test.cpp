// A child that closes all its descriptors, as a daemon does, and then opens files of its own.
#include <fcntl.h>
#include <sys/stat.h>

#include "base/checked_fd.h"
#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

constexpr int descriptor_count = 64;

class DaemonChild : public BusTest {
 protected:
  // Each number that the library had is then the log's.
  void daemonize(const Link& parent) {
    const int log = open((folder / "log").c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    for (int number = STDERR_FILENO + 1; number < descriptor_count; ++number) {
      if (number != parent.descriptor()) dup2(log, number);
    }
  }

  void expect_log_untouched(const Link& parent) {
    EXPECT_THAT(read_file(folder / "log"), IsEmpty());
    for (int number = STDERR_FILENO + 1; number < descriptor_count; ++number) {
      struct stat status {};
      EXPECT_TRUE(number == parent.descriptor() || (fstat(number, &status) == 0 && S_ISREG(status.st_mode)))
          << number;
    }
  }

  TempFolder folder;
};

TEST_F(DaemonChild, KeepsItsBytesThroughASecondForkAndACrashUntilItEnds) {
  std::optional<Tensor> tensor = counting(bus, 4 * mib, 7);
  Child child = Child::fork([&](Link& parent) {
    daemonize(parent);
    if (fork() != 0) _exit(0);
    parent.hear();
    parent.say(counts_from(*tensor, 7) ? "whole" : "damaged");
    parent.hear();
    execlp("sleep", "sleep", "1", nullptr);
  });
  EXPECT_EQ(child.wait(), 0);
  tensor.reset();
  scribble(bus, 4 * mib);
  broker.crash();
  scribble(bus, 4 * mib);
  child.say();
  EXPECT_EQ(child.hear(), "whole");
  EXPECT_EQ(bus.stats().storages, 1);
  child.say();
  EXPECT_TRUE(storages_become(0));
}

TEST_F(DaemonChild, KeepsItsBytesIfItMadeItsConnectionItself) {
  bus.put("tensor", counting(bus, 4 * mib, 7));
  Child child = Child::spawn([](Link& parent) {
    const Tensor theirs = connect().get("tensor").tensor();
    Bus own = connect();
    const Tensor made = counting(own, 4 * mib, 9);
    for (int number = STDERR_FILENO + 1; number < descriptor_count; ++number) {
      if (number != parent.descriptor()) close(number);
    }
    parent.say();
    parent.hear();
    EXPECT_TRUE(counts_from(theirs, 7) && counts_from(made, 9));
  });
  child.hear();
  bus.delete_name("tensor");
  EXPECT_EQ(bus.stats().storages, 1);
  scribble(bus, 4 * mib);
  child.say();
  EXPECT_EQ(child.wait(), 0);
  EXPECT_TRUE(storages_become(0));
}

TEST_F(DaemonChild, AnOldConnectionNeverTakesALaterOnesDescriptorForItsOwn) {
  const base::CheckedFd old(base::Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)));
  const int number = old.get();
  close(number);
  for (int round = 0; round < 200; ++round) {
    const base::CheckedFd later(base::Fd(open("/dev/null", O_RDONLY | O_CLOEXEC)));
    ASSERT_EQ(std::pair(old.get(), later.get()), std::pair(-1, number));
  }
}

TEST_F(DaemonChild, NeverHasItsFilesWrittenOrClosedAndCanConnectAgain) {
  for (const bool has_called : {false, true}) {
    std::optional<Tensor> tensor = counting(bus, 4 * mib, 7);
    std::optional<Channel> jobs = bus.channel("jobs");
    std::ignore = jobs->native_handle();
    Child child = Child::fork([&](Link& parent) {
      if (has_called) bus.stats();
      daemonize(parent);
      tensor.reset();
      EXPECT_FAILS(jobs->send(1), broker_lost, "closed");
      jobs.reset();
      EXPECT_EQ(Child::fork([&](Link& /*parent*/) { expect_log_untouched(parent); }).wait(), 0);
      bus.close();
      connect().channel("jobs").send(2);
      expect_log_untouched(parent);
    });
    EXPECT_EQ(child.wait(), 0);
    EXPECT_EQ(jobs->recv(no_wait).integer(), 2);
  }
}

}  // namespace
}  // namespace tensorbus::testing
