#include <csignal>

#include "proto/limits.h"
#include "tests/support/fixture.h"
#include "tests/support/raw_client.h"

namespace tensorbus::testing {
namespace {

class Fairness : public BusTest {
 protected:
  Fairness() : BusTest({.arguments = {"--client-memory=8MiB"}, .descriptor_limit = 256}) {}

  static void expect_others_are_served() {
    EXPECT_EQ(Child::spawn([](Link& /*parent*/) {
                Bus own = connect();
                own.put("other", counting(own, 64), {.readonly = true});
                own.channel("other").send(own.redeem(own.ticket(1)), no_wait);
              }).wait(),
              0);
  }

  // How many times the action works before it fails so.
  static int count_until(ErrorCode code, std::string_view text, const std::function<void(int)>& action) {
    int count = 0;
    EXPECT_TRUE(fails(
        [&] {
          for (; count < 100'000; ++count) action(count);
        },
        code, text));
    return count;
  }

  Bytes megabyte = Bytes(mib);
};

TEST_F(Fairness, ASenderWaitsAtItsLimitOfQueuedBytesAndLosesNothing) {
  Channel jobs = bus.channel("jobs", 1000);
  const int sent = count_until(ErrorCode::timeout, "--client-memory", [&](int job) {
    jobs.send(List{job, megabyte}, no_wait);
    jobs.flush();
  });
  EXPECT_EQ(sent, 8);
  expect_others_are_served();
  broker.upgrade();
  Channel second = bus.channel("second");
  second.send(1, no_wait);
  const WaitingThread sender(bus, [&] { second.send(2); });
  for (int job = 0; job < sent; ++job) EXPECT_EQ(jobs.recv(no_wait).list()[0].integer(), job);
}

TEST_F(Fairness, ASenderWithManyChannelsWaitsTooAndAllThatReturnedArrives) {
  Child sender = Child::spawn([](Link& parent) {
    Bus own = connect();
    std::vector<Channel> channels;
    while (channels.size() < 200) channels.push_back(own.channel(std::to_string(channels.size())));
    const Value value = Bytes(4 * mib);
    // Under a sanitizer, the broker can take so long to rewrite its journal that it seems to be stopped. A
    // send that gives up with `unavailable` must arrive too.
    const auto send = [&](int index) {
      while (true) {
        try {
          return channels.at(static_cast<std::size_t>(index)).send(value, 1s);
        } catch (const Error& failure) {
          if (std::string_view(failure.what()).find("may be stopped") == std::string_view::npos) throw;
          own.stats();
          if (failure.code() == ErrorCode::unavailable) return;
        }
      }
    };
    parent.say(count_until(ErrorCode::timeout, "--client-memory", send));
  });
  const std::int64_t returned = sender.hear_number();
  EXPECT_EQ(sender.wait(), 0);
  EXPECT_LT(returned, 100);
  for (std::int64_t index = 0; index < 200; ++index)
    EXPECT_EQ(bus.channel(std::to_string(index)).try_recv().has_value(), index < returned) << index;
}

TEST_F(Fairness, ASubscriberPaysForItsOwnQueueAndNeverStallsThePublisherUnasked) {
  Child subscriber = Child::spawn([](Link& parent) {
    Subscription camera =
        connect().subscribe("camera", {.capacity = 1'000'000, .overflow = Overflow::drop_oldest});
    parent.say();
    parent.hear();
    EXPECT_GE(camera.recv(no_wait).list()[0].integer(), 32);
    EXPECT_GE(camera.dropped(), 32);
  });
  subscriber.hear();
  for (int frame = 0; frame < 40; ++frame) bus.publish("camera", List{frame, megabyte}, {.timeout = no_wait});
  bus.stats();
  subscriber.say();
  EXPECT_EQ(subscriber.wait(), 0);
}

TEST_F(Fairness, NamesAndTicketsAreRefusedPastTheLimitUntilSomeGo) {
  EXPECT_EQ(count_until(ErrorCode::out_of_memory, "--client-memory",
                        [&](int name) { bus.put(std::to_string(name), megabyte); }),
            8);
  EXPECT_FAILS(bus.ticket(1), out_of_memory, "names and tickets");
  ReservedTicket unacknowledged = bus.reserve_ticket();
  const std::string text = unacknowledged.text();
  bus.issue(std::move(unacknowledged), 2);
  EXPECT_EQ(bus.redeem(text).integer(), 2);
  expect_others_are_served();
  bus.delete_name("0");
  EXPECT_EQ(bus.redeem(bus.ticket(1)).integer(), 1);
}

TEST_F(Fairness, OneClientGetsAtMostHalfOfTheDescriptors) {
  const std::int64_t number = 0;
  const Tensor source = wrap(&number, {1}, DType::int64);
  EXPECT_EQ(count_until(ErrorCode::unavailable, "at most 128 segments",
                        [&](int name) { bus.put(std::to_string(name), source, {.readonly = true}); }),
            128);
  expect_others_are_served();
  broker.crash();
  EXPECT_EQ(bus.names().size(), 129);
}

TEST_F(Fairness, HandlesAreLimited) {
  RawClient greedy(broker.socket());
  wire::Request request;
  request.mutable_open()->set_name("jobs");
  for (std::size_t handle = 1; handle <= proto::max_handles + 1; ++handle) {
    request.mutable_open()->set_handle(handle);
    if (handle % 512 != 0 && handle <= proto::max_handles) {
      greedy.try_post(request);
    } else {
      EXPECT_EQ(greedy.call(request).failure().message().find("at most 65536 handles") != std::string::npos,
                handle > proto::max_handles);
    }
  }
  expect_others_are_served();
}

TEST_F(Fairness, WarningsAreCountedOnceThereAreMany) {
  for (int client = 0; client < 50; ++client) {
    RawClient broken(broker.socket());
    broken.notify({});
    broken.farewell();
  }
  EXPECT_EQ(std::ranges::count(broker.log(), '\n'), 5);
  broker.keeper().end(SIGTERM);
  EXPECT_THAT(broker.log(), HasSubstr("expelled: 45 more were not logged"));
}

}  // namespace
}  // namespace tensorbus::testing
