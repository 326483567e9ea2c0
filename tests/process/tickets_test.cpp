#include <sys/socket.h>

#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

using Tickets = BusTest;

TEST_F(Tickets, AreUrlSafeAndLastForTheirUses) {
  const std::string ticket = bus.ticket(counting(bus, 64), {.uses = 2});
  EXPECT_THAT(ticket, ::testing::MatchesRegex("tb1-[0-9a-f]{48}"));
  EXPECT_TRUE(counts_from(bus.redeem(ticket).tensor()));
  EXPECT_TRUE(counts_from(bus.redeem(ticket).tensor()));
  EXPECT_FAILS(bus.redeem(ticket), not_found, "used up");
  EXPECT_EQ(bus.stats().storages, 0);
  EXPECT_FAILS(bus.ticket(counting(bus, 64), {.uses = 0}), invalid_argument, "at least one use");
  EXPECT_EQ(bus.stats().storages, 0);
}

TEST_F(Tickets, MayLastWhileTheirStoragesAreHeldAndThenHoldNothing) {
  std::optional<Tensor> kept = counting(bus, 64);
  const std::string ticket = bus.ticket(List{*kept, 7}, {.lasts_while_held = true});
  const std::string cancelled = bus.ticket(*kept, {.lasts_while_held = true});
  const std::string partly_gone = bus.ticket(List{*kept, counting(bus, 64)}, {.lasts_while_held = true});
  for (const std::string& each : {ticket, cancelled, partly_gone}) bus.redeem(each);
  bus.cancel(cancelled);
  EXPECT_EQ(bus.stats().tickets, 0);
  for (const auto restart : {&Broker::crash, &Broker::upgrade}) {
    (broker.*restart)();
    EXPECT_EQ(bus.redeem(ticket).list().at(0).tensor().storage(), kept->storage());
  }
  EXPECT_FAILS(bus.redeem(cancelled), not_found, "cancelled");
  EXPECT_FAILS(bus.redeem(partly_gone), not_found, "used up");
  kept.reset();
  EXPECT_TRUE(storages_become(0));
  EXPECT_FAILS(bus.redeem(ticket), not_found, "used up");
}

TEST_F(Tickets, OfABusyPipeCrowdOutOnlyEachOther) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const Tensor kept = counting(bus, 64);
  const auto spend = [&](std::uint64_t pipe) {
    const std::string ticket =
        bus.ticket(List{kept, std::string(100'000, 'x')}, {.pipe = pipe, .lasts_while_held = true});
    bus.redeem(ticket);
    return ticket;
  };
  const std::uint64_t pipe = bus.watch_pipe(ends[0]);
  const std::array early{spend(0), spend(pipe)};
  for (int more = 0; more < 20; ++more) spend(pipe);
  EXPECT_NO_THROW(bus.redeem(spend(pipe)));
  EXPECT_NO_THROW(bus.redeem(early[0]));
  EXPECT_FAILS(bus.redeem(early[1]), not_found, "used up");
}

TEST_F(Tickets, EndWhenCancelledOrExpired) {
  const std::string cancelled = bus.ticket(counting(bus, 64));
  const std::string expiring = bus.ticket(counting(bus, 64), {.ttl = 20ms});
  EXPECT_TRUE(bus.cancel(cancelled));
  EXPECT_FALSE(bus.cancel(cancelled));
  EXPECT_TRUE(storages_become(0));
  EXPECT_FAILS(bus.redeem(cancelled), not_found, "cancelled");
  EXPECT_FAILS(bus.redeem(expiring), not_found, "expired");
}

TEST_F(Tickets, LingerAfterTheirIssuerIsKilled) {
  Child issuer = Child::spawn([](Link& parent) {
    Bus own = connect();
    parent.say(own.ticket(counting(own, 64)));
    parent.say(own.ticket(counting(own, 64), {.linger = no_wait}));
    parent.say_and_hang();
  });
  const std::string lasting = issuer.hear();
  const std::string fleeting = issuer.hear();
  EXPECT_EQ(bus.stats().tickets, 2);
  issuer.kill();
  EXPECT_TRUE(storages_become(1));
  EXPECT_FAILS(bus.redeem(fleeting), not_found, "expired");
  EXPECT_TRUE(counts_from(bus.redeem(lasting).tensor()));
}

TEST_F(Tickets, CanBeNamedBeforeTheirValueExists) {
  ReservedTicket reserved = bus.reserve_ticket();
  const std::string text = reserved.text();
  EXPECT_FAILS(bus.redeem(text), not_found, "");
  bus.issue(std::move(reserved), 1);
  EXPECT_FAILS(bus.issue(bus.reserve_ticket(), 2, {.uses = 0}), invalid_argument, "at least one use");
  EXPECT_FAILS(bus.issue(Broker().connect().reserve_ticket(), 3), not_found, "another broker");
  EXPECT_EQ(connect(bus.socket_path()).redeem(text).integer(), 1);
}

TEST_F(Tickets, AreFoundThoughTheBrokerHasNotReadThemYet) {
  Child issuer = Child::spawn([](Link& parent) {
    Bus own = connect();
    for (int round = 0; round < 20; ++round) {
      // The broker reads a client's bytes a part at a time, so these keep the ticket unread.
      ReservedTicket ticket = own.reserve_ticket();
      const std::string text = ticket.text();
      own.issue(std::move(ticket), Bytes(4 * mib));
      parent.say(text);
    }
  });
  for (int round = 0; round < 20; round += 2) {
    EXPECT_EQ(bus.redeem(issuer.hear()).bytes().size(), 4 * mib);
    EXPECT_TRUE(bus.cancel(issuer.hear()));
  }
  EXPECT_EQ(issuer.wait(), 0);
}

TEST_F(Tickets, NameTheirBrokerAndCannotBeGuessed) {
  std::string ticket = bus.ticket(1);
  EXPECT_FAILS(Broker().connect().redeem(ticket), not_found, "another broker");
  ticket.back() = ticket.back() == '0' ? '1' : '0';
  EXPECT_FAILS(bus.redeem(ticket), not_found, "");
  ticket.back() = 'x';
  EXPECT_FAILS(bus.redeem(ticket), invalid_argument, "is not a ticket");
  EXPECT_FAILS(bus.redeem(""), invalid_argument, "is not a ticket");
  EXPECT_FAILS(bus.redeem("tb1-00\xc4"), invalid_argument, R"("tb1-00\xc4" is not a ticket)");
}

}  // namespace
}  // namespace tensorbus::testing
