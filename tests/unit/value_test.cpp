#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

TEST(Value, LiteralsKeepTheirKinds) {
  EXPECT_EQ(Value().kind(), Value::Kind::none);
  EXPECT_EQ(Value(true).kind(), Value::Kind::boolean);
  EXPECT_EQ(Value(0).kind(), Value::Kind::integer);
  EXPECT_EQ(Value(std::uint8_t{7}).kind(), Value::Kind::integer);
  EXPECT_EQ(Value(0.5F).kind(), Value::Kind::real);
  EXPECT_EQ(Value("text").kind(), Value::Kind::string);
  EXPECT_EQ(Value(Tuple{{1, 2}}).kind(), Value::Kind::tuple);
}

TEST(Value, IsNeverNarrowed) {
  EXPECT_FAILS(Value(std::uint64_t{1} << 63), invalid_argument, "does not fit");
  EXPECT_FAILS(Value(1).real(), invalid_argument, "of kind integer, not real");
}

TEST(Value, SaysWhichItemIsMissing) {
  const Value value = Dict{{"list", List{10, 20}}, {7, "seven"}};
  EXPECT_EQ(value.at("list").at(1).integer(), 20);
  EXPECT_EQ(value.at(7).string(), "seven");
  EXPECT_FAILS(value.at("7"), not_found, "the dict has no item \"7\"");
  EXPECT_FAILS(value.at("list").at(2), not_found, "the list has no item 2");
  EXPECT_FAILS(value.at("list").at(-1), not_found, "no item -1");
}

TEST(Dict, KeepsTheFirstPlaceAndTheLastValueOfAKeyAtAnySize) {
  Dict dict;
  for (int size = 1; size <= 40; ++size) {
    dict.set(-size, 0);
    dict.set(-1, size);
    ASSERT_EQ(dict.size(), size);
    ASSERT_EQ(dict.begin()->second.integer(), size);
    ASSERT_EQ((dict.end() - 1)->first, Key(-size));
    ASSERT_EQ(dict.find(-size), &(dict.end() - 1)->second);
    ASSERT_EQ(dict.find(size), nullptr);
  }
}

}  // namespace
}  // namespace tensorbus::testing
