#include "proto/segment_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "proto/limits.h"

namespace tensorbus::proto {
namespace {

constexpr int fixed_size = F_SEAL_SHRINK | F_SEAL_GROW;
constexpr int relevant_seals = fixed_size | F_SEAL_SEAL | F_SEAL_WRITE | seal_future_write;

int seals_of(SegmentState state) {
  if (state == SegmentState::staged) return fixed_size;
  return fixed_size | F_SEAL_SEAL | (state == SegmentState::sealed ? F_SEAL_WRITE : 0);
}

void add_seals(const base::Fd& file, SegmentState state) {
  if (fcntl(file.get(), F_ADD_SEALS, seals_of(state)) != 0) throw base::system_failure("seal shared memory");
}

}  // namespace

base::Fd create_segment_file(std::uint64_t bytes, SegmentState state, const char* name) {
  // Past the limit, the kernel would send a signal that ends the program.
  if (const std::uint64_t limit = base::file_size_limit(); bytes > limit) {
    throw base::error(
        ErrorCode::out_of_memory,
        "cannot make {} of shared memory, because that counts as a file, and `ulimit -f` allows {}",
        base::describe_bytes(bytes), base::describe_bytes(limit));
  }
  base::Fd file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw base::system_failure("create shared memory");
  }
  add_seals(file, state);
  return file;
}

void seal_segment_file(const base::Fd& file) { add_seals(file, SegmentState::sealed); }

std::uint64_t check_segment_file(const base::Fd& file, SegmentState state) {
  // The seals come first: asking for them cannot block, as a stat of some other kind of file could.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & relevant_seals) != seals_of(state)) {
    throw base::invalid("a segment must be a memfd with exactly the seals {:#x}", seals_of(state));
  }
  struct statfs filesystem {};
  struct stat status {};
  if (fstatfs(file.get(), &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC ||
      (fcntl(file.get(), F_GETFL) & (O_ACCMODE | O_APPEND)) != O_RDWR || fstat(file.get(), &status) != 0) {
    throw base::invalid("a segment must be an ordinary memfd, open for reading and writing");
  }
  const auto bytes = static_cast<std::uint64_t>(status.st_size);
  if (bytes == 0 || bytes > max_segment_bytes) throw base::invalid("a segment cannot have {} bytes", bytes);
  return bytes;
}

}  // namespace tensorbus::proto
