#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "daemon/core/accounts.h"
#include "daemon/core/pages.h"
#include "daemon/core/quota.h"
#include "daemon/core/recorder.h"
#include "daemon/core/snapshot.h"

namespace tensorbus::core {

// Memory that storages lie in, and how much of it is paid for. It lives while it has an owner or a storage.
//
// A memfd is paid for by the page. An owner reuses and punches its own pages. Once it has gone, they are
// punched as their storages go. A GPU's allocation is paid for as a whole, and a borrowed block not at all.
class Segment {
 public:
  Segment(SegmentId id, std::optional<PeerId> owner, SegmentFile file, Quota& quota, LimitCharge charge,
          Outbox& outbox, Recorder& recorder);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  // Throws ProtocolError if the pieces lie outside the file.
  [[nodiscard]] std::uint64_t bytes_in(proto::Pieces pieces) const;
  // Those of them that are not reserved yet.
  [[nodiscard]] std::uint64_t bytes_to_reserve(proto::Pieces pieces) const;
  // False if the quota is short.
  [[nodiscard]] bool try_reserve(proto::Pieces pieces);
  // Takes back pages that the owner has punched. Throws ProtocolError.
  void surrender(Extent pages);

  // For a storage that a peer is about to register. Throws ProtocolError.
  void check_has_room_for(const proto::StorageSpec& storage) const;
  // Throws ProtocolError unless the storage lies in reserved pages.
  void occupy(const proto::StorageSpec& storage);
  void vacate(const proto::StorageSpec& storage);

  // Makes a GPU's reserved segment ready for storages.
  void attach(base::SharedFd descriptor);
  void mark_sealed();
  void disown();
  // For a restored segment. If it has no owner, the last broker may have died between a record and its punch.
  void punch_again();

  // Sends the descriptor, unless the peer has had it.
  void share_with(PeerId peer);
  void note_mapped_by(PeerId peer);
  void unshare(PeerId peer);
  // For a peer that page-locks parts of it, and so would go on seeing the old pages.
  void report_punches_to(PeerId peer);

  [[nodiscard]] SegmentId id() const { return id_; }
  [[nodiscard]] const SegmentFile& file() const { return state_.file; }
  [[nodiscard]] const Quota& quota() const { return state_.quota_charge.quota(); }
  [[nodiscard]] bool is_on_device() const { return state_.file.device != proto::host; }
  [[nodiscard]] bool is_pinned_by(PeerId peer) const { return state_.pinners.contains(peer); }
  [[nodiscard]] bool is_borrowed() const { return !state_.file.ipc_handle.empty(); }
  [[nodiscard]] bool is_sealed() const { return state_.file.state == proto::SegmentState::sealed; }
  [[nodiscard]] std::uint64_t reserved_bytes() const { return state_.quota_charge.bytes(); }
  [[nodiscard]] std::uint64_t occupied_bytes() const { return state_.occupied_bytes; }
  // Reserved, but in no storage that the broker knows.
  [[nodiscard]] std::uint64_t unregistered_bytes() const;

  void save(Recorder& recorder) const;
  // For a segment that has been made from the saved record.
  void restore(const Snapshot::Segment& saved);

 private:
  // The kernel frees a sealed file whole or not at all, and so does a GPU's driver.
  [[nodiscard]] bool goes_by_the_page() const { return !is_on_device() && !is_sealed(); }
  void reclaim_spare(Extent within);
  void give_up(Extent pages);

  void record(Recorder& recorder) const;
  void record_mapper(Recorder& recorder, PeerId peer) const;

  struct State {
    std::optional<PeerId> owner;
    SegmentFile file;
    QuotaCharge quota_charge;
    LimitCharge limit_charge;
    Pages pages{};
    std::uint64_t occupied_bytes = 0;
    std::set<PeerId> informed{};  // They have it mapped.
    std::set<PeerId> pinners{};
  };

  SegmentId id_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
