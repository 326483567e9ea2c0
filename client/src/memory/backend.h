#pragma once

#include <functional>
#include <optional>
#include <span>

#include "client/src/memory/new_segment.h"

namespace tensorbus::detail {

// Bytes to copy to the bus. They are not empty.
struct Source {
  std::span<const std::byte> bytes;
  bool is_on_host = true;
};

// Hears of each run of bytes that has been copied.
using OnCopied = std::function<void(std::uint64_t)>;

struct Placement {
  Arena::Block block;
  std::uint64_t used_bytes;  // So many at its start may have been used before. The rest are zeros.
};

// What differs between the host and a GPU when new storages are made. One object serves one call.
class Backend {
 public:
  virtual ~Backend() = default;

  // The kind and device of its storages.
  [[nodiscard]] virtual proto::StorageSpec describe(std::uint64_t bytes) const = 0;
  [[nodiscard]] virtual std::uint64_t alignment(std::uint64_t bytes) const = 0;

  // ---- Writable storages ----

  // From memory that this process has already.
  virtual std::optional<Arena::Block> take(std::uint64_t bytes) REQUIRES(connection_lock) = 0;
  // Lets dropped storages come back. It may wait longer if the allocation is about to be refused.
  virtual void collect_freed(bool is_last_try) REQUIRES(connection_lock) = 0;
  // Takes more of the quota. Throws out_of_memory.
  virtual Placement grow(std::uint64_t bytes) REQUIRES(connection_lock) = 0;
  // Makes grow() ask for no more than it needs. False if it has never asked for more.
  virtual bool give_up_spare_room() = 0;

  // The bytes are in place once finish() has returned.
  virtual void clear(StorageState& storage, std::uint64_t bytes) EXCLUDES(connection_lock) = 0;
  virtual void copy(const SharedStorage& storage, const Source& source, const OnCopied& on_copied)
      EXCLUDES(connection_lock) = 0;
  virtual void finish(const OnCopied& on_copied) EXCLUDES(connection_lock) = 0;

  // ---- Readonly storages, which get a segment of their own ----

  // Gives the segment its memory, and maps that for writing.
  virtual void stage(NewSegment& segment, std::uint64_t bytes) REQUIRES(connection_lock) = 0;
  // Copies each source to its storage's offset, and returns the segment mapped for reading only.
  virtual SegmentMemory fill_and_seal(const NewSegment& segment, std::span<const proto::StorageSpec> specs,
                                      std::span<const Source> sources, const OnCopied& on_copied)
      EXCLUDES(connection_lock) = 0;
};

}  // namespace tensorbus::detail
