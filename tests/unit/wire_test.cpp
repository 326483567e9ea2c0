#include <sys/socket.h>

#include <array>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "base/text.h"
#include "proto/bundle.h"
#include "proto/frames.h"
#include "proto/protocol_error.h"
#include "proto/segment_file.h"
#include "tests/support/raw_client.h"

namespace tensorbus::proto {
namespace {

using namespace std::string_literals;

RC_GTEST_PROP(Frames, ArriveWholeAndEachWithItsOwnDescriptor, (const std::vector<std::uint16_t>& sizes)) {
  std::array<int, 2> ends{};
  RC_ASSERT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const base::Fd near(ends[0]);
  const base::Fd far(ends[1]);
  FrameWriter writer;
  wire::Request request;
  for (const std::size_t size : sizes) {
    request.set_delete_name(std::string(size, 'x'));
    writer.append(request, size % 3 == 1
                               ? std::make_shared<base::Fd>(create_segment_file(size, SegmentState::staged))
                               : nullptr);
  }
  FrameReader reader;
  for (const std::size_t size : sizes) {
    std::optional<Frame> frame = reader.next();
    for (; !frame; frame = reader.next()) {
      writer.flush(near.get());
      RC_ASSERT(reader.fill(far.get()).value() > 0U);
    }
    RC_ASSERT(request.ParseFromString(std::string(frame->payload)) && request.delete_name().size() == size);
    const std::uint64_t file_bytes =
        frame->descriptor ? check_segment_file(frame->descriptor, SegmentState::staged) : 0;
    RC_ASSERT(file_bytes == (size % 3 == 1 ? size : 0));
  }
}

// A released client sends these bytes, and every later broker must understand them.
TEST(Wire, Version1HasTheseBytes) {
  wire::Request request;
  request.mutable_send()->set_handle(1);
  *request.mutable_send()->mutable_bundle() =
      testing::bundle_of({{2, 3}, StorageKind::cpu, 24, 5, 64}, {2, 3}, {-3, 1}, 3);
  EXPECT_EQ(request.SerializeAsString(),
            "\x12\x29\x08\x01\x12\x25"
            "\x0a\x12\x11\x09\x02\0\0\0\0\0\0\0\x10\x03\x20\x18\x28\x05\x30\x40"
            "\x12\x0f\x0e\x08\x0b\x38\x0c\x42\x02\x02\x03\x4a\x02\x05\x02\x50\x03"s);
}

std::string tree_of(const std::vector<std::pair<wire::Node::Kind, std::uint32_t>>& nodes) {
  std::string table;
  for (const auto& [kind, count] : nodes) {
    wire::Node node;
    node.set_kind(kind);
    node.set_count(count);
    append_record(table, node);
  }
  return table;
}

TEST(Tree, MustBeExactlyOneValue) {
  using wire::Node;
  EXPECT_NO_THROW(
      check_tree(tree_of({{Node::DICT, 1}, {Node::TEXT, 0}, {Node::LIST, 1}, {Node::NONE, 0}}), {}));
  EXPECT_THROW(check_tree("", {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{Node::NONE, 0}, {Node::NONE, 0}}), {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{Node::LIST, 2}, {Node::NONE, 0}}), {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{Node::LIST, 0xFFFFFFFF}, {Node::NONE, 0}}), {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{Node::DICT, 1}, {Node::REAL, 0}, {Node::NONE, 0}}), {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{Node::STORAGE, 0}}), {}), ProtocolError);
  EXPECT_THROW(check_tree(tree_of({{static_cast<Node::Kind>(99), 0}}), {}), ProtocolError);
}

TEST(Tree, CannotHideItsDepthInLastChildren) {
  std::vector nodes(100'000, std::pair(wire::Node::LIST, 1U));
  nodes.emplace_back(wire::Node::NONE, 0);
  EXPECT_THROW(check_tree(tree_of(nodes), {}), ProtocolError);
}

TEST(Text, SizesAreShort) {
  EXPECT_EQ(base::describe_bytes(0), "0 B");
  EXPECT_EQ(base::describe_bytes(1023), "1023 B");
  EXPECT_EQ(base::describe_bytes(300 << 20), "300 MiB");
  EXPECT_EQ(base::describe_bytes(std::uint64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(base::describe_bytes(~std::uint64_t{0}), "16 EiB");
}

TEST(Text, Utf8IsStrict) {
  EXPECT_TRUE(base::is_utf8("naïve 模型 🙂"));
  for (const char* bad : {"\xff", "\xc3", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"})
    EXPECT_FALSE(base::is_utf8(bad));
}

}  // namespace
}  // namespace tensorbus::proto
