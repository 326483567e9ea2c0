#pragma once

#include <map>
#include <set>
#include <string>

#include "daemon/core/storages.h"
#include "proto/limits.h"

namespace tensorbus::testing {

// Keeps what the core reports.
struct RecordingOutbox final : core::Outbox {
  // All storages here are made of whole blocks, which are far fewer than pages.
  static constexpr std::uint64_t block_bytes = proto::piece_bytes / 4;
  using Block = std::pair<proto::SegmentId, std::uint64_t>;

  struct Arrival {
    std::string nodes;
    std::string metadata;
    std::uint32_t attempt;
  };

  static void insert_blocks(std::set<Block>& blocks, proto::SegmentId segment, std::uint64_t offset,
                            std::uint64_t bytes) {
    for (auto block = offset / block_bytes; block * block_bytes < offset + bytes; ++block)
      blocks.emplace(segment, block);
  }

  void answer(core::Call call, std::uint64_t /*number*/) override { outcomes.emplace(call, true); }
  void refuse(core::Call call, const Error& /*reason*/) override { outcomes.emplace(call, false); }

  void deliver(core::Call call, const core::Delivery& delivery) override {
    answer(call, 0);
    for (const core::SharedBundle& bundle : delivery.bundles) {
      deliveries.emplace(call.peer, bundle->nodes);
      arrivals.push_back({bundle->nodes, bundle->metadata, delivery.attempt});
      for (const core::Hold& storage : bundle->holds) {
        const proto::SegmentId segment = arrived_storages.emplace_back(storage->spec()).segment;
        if (segment != proto::no_segment && !shared.contains({call.peer, segment})) ++unmappable_deliveries;
      }
    }
  }

  void share_segment(core::PeerId peer, proto::SegmentId segment,
                     const core::SegmentFile& /*file*/) override {
    if (!shared.emplace(peer, segment).second) ++repeated_descriptors;
  }

  void segment_gone(core::PeerId peer, proto::SegmentId segment) override { shared.erase({peer, segment}); }
  void freed(core::PeerId /*owner*/, const proto::StorageSpec& storage) override {
    frees.insert(storage.id.low);
  }

  void punch(const base::SharedFd& file, std::uint64_t offset, std::uint64_t bytes) override {
    const proto::SegmentId segment = segment_of.at(file);
    backed.erase(backed.lower_bound({segment, offset / block_bytes}),
                 backed.lower_bound({segment, (offset + bytes) / block_bytes}));
  }

  void refuse_unseen(core::Call call, std::span<const proto::DeviceId> /*devices*/) override {
    outcomes.emplace(call, false);
  }
  void share_board(core::PeerId /*peer*/, core::SeatAtBoard /*seat*/,
                   const base::SharedFd& /*file*/) override {}
  void share_lane(core::PeerId /*peer*/, core::SeatAtBoard /*seat*/,
                  const base::SharedFd& /*file*/) override {}
  void board_gone(core::PeerId /*peer*/, core::SeatAtBoard /*board*/) override {}
  void cancelled(core::PeerId worker, proto::CallKey call) override { cancellations.emplace(worker, call); }
  void caller_gone(core::PeerId /*worker*/, std::uint64_t /*inbox*/) override {}
  void report_failed_job(std::string_view /*what*/) override { ++failed_jobs; }
  void report_eviction(std::string_view /*what*/) override {}
  void report_damage(std::string_view /*what*/) override {}
  void owner_gone(core::PeerId /*peer*/, proto::SegmentId /*segment*/) override {}
  void punched(core::PeerId /*peer*/, proto::SegmentId /*segment*/, proto::Extent /*pages*/) override {}
  void returned(core::PeerId /*lender*/, proto::StorageId /*storage*/) override {}
  void raise_credit(core::PeerId /*peer*/, proto::HandleId /*handle*/, std::uint64_t /*limit*/) override {}
  void lower_credit(core::PeerId /*peer*/, proto::HandleId /*handle*/, std::uint64_t /*limit*/) override {}
  void refuse_send(core::PeerId /*peer*/, proto::HandleId /*handle*/, const Error& /*reason*/) override {}
  void readable(core::PeerId /*peer*/, proto::HandleId /*handle*/) override {}
  void ask_to_trim(core::PeerId /*owner*/, std::chrono::milliseconds /*period*/) override {}

  std::multimap<core::Call, bool> outcomes;
  std::multiset<std::pair<core::PeerId, std::string>> deliveries;
  std::vector<Arrival> arrivals;
  std::vector<proto::StorageSpec> arrived_storages;
  std::multiset<std::uint64_t> frees;
  std::set<std::pair<core::PeerId, proto::SegmentId>> shared;
  std::map<base::SharedFd, proto::SegmentId> segment_of;
  std::set<Block> backed;  // Reserved, and not punched since.
  std::multiset<std::pair<core::PeerId, proto::CallKey>> cancellations;
  std::size_t failed_jobs = 0;
  int unmappable_deliveries = 0;
  int repeated_descriptors = 0;
};

}  // namespace tensorbus::testing
