#include "client/src/memory/sealed.h"

#include <algorithm>
#include <cstring>

#include "client/src/memory/new_segment.h"

namespace tensorbus::detail {
namespace {

using proto::Pieces;
using proto::SegmentState;
using Specs = std::vector<proto::StorageSpec>;

// Creates the segment, with room for storages of these sizes.
Specs lay_out(NewSegment& segment, Ledger& ledger, std::span<const std::uint64_t> sizes) {
  // No sum can wrap, and one that has been cut short is refused.
  constexpr std::uint64_t too_many_bytes = 2 * proto::max_segment_bytes;
  Specs specs;
  std::uint64_t end = 0;
  for (const std::uint64_t bytes : sizes) {
    const std::uint64_t offset = proto::round_up(end, alignment_for(bytes));
    specs.push_back({ledger.mint_id(), StorageKind::cpu, bytes, proto::no_segment, offset});
    end = std::min(offset + std::min(bytes, too_many_bytes), too_many_bytes);
  }
  segment.create(proto::round_up(end, page_bytes()), SegmentState::staged, Pieces::covering(0, end));
  for (proto::StorageSpec& spec : specs) spec.segment = segment.id();
  return specs;
}

// Each piece is filled right after the kernel has cleared it, while it is in the cache.
void copy_in(const Mapping& mapping, std::span<const proto::StorageSpec> specs,
             std::span<const std::span<const std::byte>> sources,
             const std::function<void(std::uint64_t)>& on_copied) {
  std::uint64_t populated = 0;
  for (std::size_t index = 0; index < specs.size(); ++index) {
    std::uint64_t offset = specs[index].offset;
    for (std::span<const std::byte> rest = sources[index]; !rest.empty();) {
      for (; populated * proto::piece_bytes <= offset; ++populated) mapping.populate({populated, 1});
      const std::uint64_t run = std::min<std::uint64_t>(rest.size(), populated * proto::piece_bytes - offset);
      std::memcpy(mapping.data() + offset, rest.data(), run);
      on_copied(run);
      rest = rest.subspan(run);
      offset += run;
    }
  }
}

// Afterwards nothing maps the file for writing, even if another thread still has one of the tensors.
void lend_out(std::shared_ptr<Mapping> mapping, const Specs& specs,
              const std::function<void(const std::vector<Tensor>&)>& fill) {
  const auto cut_off = [](std::shared_ptr<Mapping>* lent) {
    if (lent->use_count() > 1) (*lent)->leave_file();
    lent->reset();
  };
  const std::unique_ptr<std::shared_ptr<Mapping>, decltype(cut_off)> loan(&mapping);
  mapping->populate(Pieces::covering(0, mapping->bytes()));
  std::vector<Tensor> tensors;
  for (const proto::StorageSpec& spec : specs) {
    tensors.push_back(
        wrap(mapping->data() + spec.offset, {static_cast<std::int64_t>(spec.bytes)}, DType::uint8, mapping));
  }
  fill(tensors);
}

}  // namespace

std::vector<SharedStorage> copy_sealed(Connection& connection,
                                       std::span<const std::span<const std::byte>> sources,
                                       const std::function<void(std::uint64_t)>& on_copied) {
  std::vector<std::uint64_t> sizes(sources.size());
  std::ranges::transform(sources, sizes.begin(), &std::span<const std::byte>::size);
  std::vector<SharedStorage> storages;
  Lock lock = connection.lock_for_call();
  NewSegment segment(connection, lock);
  const Specs specs = lay_out(segment, connection.ledger(lock), sizes);
  auto staging = std::make_unique<Mapping>(segment.file(), SegmentState::staged);
  {
    const Unlocked unlocked(lock);
    copy_in(*staging, specs, sources, on_copied);
    staging.reset();
    proto::seal_segment_file(segment.file());
  }
  segment.seal(specs, std::make_shared<Mapping>(segment.file(), SegmentState::sealed), storages);
  return storages;
}

std::vector<SharedStorage> fill_sealed(Connection& connection, std::span<const std::uint64_t> sizes,
                                       const std::function<void(const std::vector<Tensor>&)>& fill) {
  std::shared_ptr<Mapping> filled;
  std::vector<std::span<const std::byte>> contents;
  return despite_crashes([&] {
    // The broker that knew the first segment has gone.
    if (filled) return copy_sealed(connection, contents, [](std::uint64_t /*bytes*/) {});
    std::vector<SharedStorage> storages;
    Lock lock = connection.lock_for_call();
    NewSegment segment(connection, lock);
    const Specs specs = lay_out(segment, connection.ledger(lock), sizes);
    auto staging = std::make_shared<Mapping>(segment.file(), SegmentState::staged);
    {
      const Unlocked unlocked(lock);
      try {
        lend_out(std::move(staging), specs, fill);
      } catch (const Crash& crash) {
        // From a call that `fill` made. As a plain Error, it starts no second attempt.
        throw Error(crash.code(), crash.what());
      }
      proto::seal_segment_file(segment.file());
    }
    filled = std::make_shared<Mapping>(segment.file(), SegmentState::sealed);
    for (const proto::StorageSpec& spec : specs)
      contents.emplace_back(filled->data() + spec.offset, spec.bytes);
    segment.seal(specs, filled, storages);
    return storages;
  });
}

}  // namespace tensorbus::detail
