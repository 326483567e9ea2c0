#include "base/text.h"

#include <gtest/gtest.h>

namespace tensorbus::testing {
namespace {

using base::quote;

TEST(Quote, KeepsLettersAndEscapesTheRest) {
  EXPECT_EQ(quote("größe 名"), "\"größe 名\"");
  EXPECT_EQ(quote("a\"\\\n\033[2J"), R"("a\"\\\n\x1b[2J")");
  EXPECT_EQ(quote(""), R"("")");
}

TEST(Quote, ABrokenSequenceCostsOnlyItsOwnBytes) {
  EXPECT_EQ(quote("a\xc4"), R"("a\xc4")");
  EXPECT_EQ(quote("\xe5\x90z\xff名"), R"("\xe5\x90z\xff名")");
}

TEST(Quote, AnyTwoLastBytesGiveText) {
  for (int pair = 0; pair < 1 << 16; ++pair) {
    const std::string text{'a', static_cast<char>(pair >> 8), static_cast<char>(pair)};
    ASSERT_TRUE(base::is_utf8(quote(text))) << pair;
  }
}

}  // namespace
}  // namespace tensorbus::testing
