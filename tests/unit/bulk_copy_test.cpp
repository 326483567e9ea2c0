#include <cstring>
#include <numeric>

#include "client/src/memory/bulk_copy.h"
#include "tests/support/fixture.h"

namespace tensorbus::testing {
namespace {

TEST(BulkCopy, CopiesExactlyItsBytesAtAnySizeAndAlignment) {
  std::vector<std::uint32_t> numbers(5 << 20);
  std::iota(numbers.begin(), numbers.end(), 1);
  const std::span<const std::byte> all = std::as_bytes(std::span(numbers));
  std::vector<std::byte> room(all.size() + 256);
  std::byte* const aligned = room.data() + (64 - reinterpret_cast<std::uintptr_t>(room.data()) % 64);
  for (const std::size_t bytes : {1U, 16U << 20, (16U << 20) + 63, (19U << 20) + 65}) {
    for (const auto& [from, to] : {std::pair(0U, 0U), {3U, 0U}, {0U, 5U}}) {
      std::memset(room.data(), 0xEE, room.size());
      detail::bulk_copy(aligned + to, all.subspan(from, bytes));
      EXPECT_EQ(std::memcmp(aligned + to, all.data() + from, bytes), 0) << bytes << " " << from << " " << to;
      EXPECT_EQ(*(aligned + to - 1), std::byte{0xEE});
      EXPECT_EQ(aligned[to + bytes], std::byte{0xEE});
    }
  }
}

}  // namespace
}  // namespace tensorbus::testing
