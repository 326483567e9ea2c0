#include "proto/board.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/times.h"
#include "proto/limits.h"
#include "proto/segment_file.h"

namespace tensorbus::proto {
namespace {

constexpr int lane_seals = F_SEAL_SHRINK | F_SEAL_GROW | seal_future_write | F_SEAL_SEAL;

struct EntryHeader {
  std::uint64_t number;
  std::uint16_t storages_bytes;
  std::uint16_t nodes_bytes;
  std::uint32_t metadata_bytes;
};
static_assert(max_lane_entry_bytes <= UINT16_MAX);

}  // namespace

void Bell::ring_anyway(std::uint32_t most_woken) {
  ++rings_;
  syscall(SYS_futex, &rings_, FUTEX_WAKE, std::min(most_woken, everyone));
}

bool Bell::wait(std::uint32_t seen, std::chrono::steady_clock::time_point deadline) {
  // With a deadline, however far, a signal handler always ends the call.
  const timespec until = base::to_timespec(deadline.time_since_epoch());
  return syscall(SYS_futex, &rings_, FUTEX_WAIT_BITSET, seen, &until, nullptr, FUTEX_BITSET_MATCH_ANY) != 0 &&
         errno == EINTR;
}

std::size_t Lane::lines_for(EntryParts parts) {
  return round_up(sizeof(EntryHeader) + parts.storages.size() + parts.nodes.size() + parts.metadata.size(),
                  lane_line_bytes) /
         lane_line_bytes;
}

void Lane::write(std::uint16_t line, std::uint64_t number, EntryParts parts) {
  const auto& [storages, nodes, metadata] = parts;
  const EntryHeader header{number, static_cast<std::uint16_t>(storages.size()),
                           static_cast<std::uint16_t>(nodes.size()),
                           static_cast<std::uint32_t>(metadata.size())};
  char* next = bytes.data() + line * lane_line_bytes;
  std::memcpy(next, &header, sizeof header);
  next += sizeof header;
  for (const std::string_view part : {storages, nodes, metadata}) next = std::ranges::copy(part, next).out;
}

bool Lane::read(std::uint16_t line, std::uint64_t number, LaneEntry& copy) const {
  const std::size_t start = line * lane_line_bytes;
  if (start >= lane_bytes) return false;
  EntryHeader header{};
  std::memcpy(&header, bytes.data() + start, sizeof header);
  // Without this, the compiler could read the lengths again after they have been checked.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  const std::size_t entry_bytes =
      sizeof header + header.storages_bytes + header.nodes_bytes + header.metadata_bytes;
  if (header.number != number || entry_bytes > std::min(max_lane_entry_bytes, lane_bytes - start))
    return false;
  const char* const tables = bytes.data() + start + sizeof header;
  copy.storages.assign(tables, header.storages_bytes);
  copy.nodes.assign(tables + header.storages_bytes, header.nodes_bytes);
  copy.metadata.assign(tables + header.storages_bytes + header.nodes_bytes, header.metadata_bytes);
  return true;
}

base::Fd create_board_file() { return create_segment_file(sizeof(Board), SegmentState::writable, "board"); }

base::Fd create_lane_file() { return create_segment_file(lane_bytes, SegmentState::staged, "lane"); }

void seal_lane_file(const base::Fd& file) {
  if (fcntl(file.get(), F_ADD_SEALS, lane_seals) != 0) throw base::system_failure("seal a lane");
}

void check_lane_file(const base::Fd& file) {
  // The seals come first: asking for them cannot block, as a stat of some other kind of file could.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs filesystem {};
  struct stat status {};
  if (seals < 0 || (seals & lane_seals) != lane_seals || fstatfs(file.get(), &filesystem) != 0 ||
      filesystem.f_type != TMPFS_MAGIC || fstat(file.get(), &status) != 0 ||
      std::cmp_not_equal(status.st_size, lane_bytes)) {
    throw base::invalid("a lane must be an ordinary memfd of {} bytes with the seals {:#x}", lane_bytes,
                        lane_seals);
  }
}

}  // namespace tensorbus::proto
