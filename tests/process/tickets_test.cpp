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
  const std::string reserved = bus.reserve_ticket();
  EXPECT_FAILS(bus.redeem(reserved), not_found, "");
  EXPECT_EQ(bus.ticket(1, {.reserved = reserved}), reserved);
  EXPECT_FAILS(bus.ticket(2, {.reserved = reserved}), invalid_argument, "exists already");
  EXPECT_FAILS(bus.ticket(3, {.reserved = Broker().connect().reserve_ticket()}), not_found, "another broker");
  EXPECT_EQ(connect(bus.socket_path()).redeem(reserved).integer(), 1);
}

TEST_F(Tickets, NameTheirBrokerAndCannotBeGuessed) {
  std::string ticket = bus.ticket(1);
  EXPECT_FAILS(Broker().connect().redeem(ticket), not_found, "another broker");
  ticket.back() = ticket.back() == '0' ? '1' : '0';
  EXPECT_FAILS(bus.redeem(ticket), not_found, "");
  ticket.back() = 'x';
  EXPECT_FAILS(bus.redeem(ticket), invalid_argument, "is not a ticket");
  EXPECT_FAILS(bus.redeem(""), invalid_argument, "is not a ticket");
}

}  // namespace
}  // namespace tensorbus::testing
