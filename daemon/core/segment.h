#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "daemon/core/accounts.h"
#include "daemon/core/quota.h"
#include "daemon/core/recorder.h"

namespace tensorbus::core {

// Memory that storages lie in, and how much of it is paid for. It lives while it has an owner or a storage.
//
// A memfd is paid for by the piece. An owner reuses and punches its own pieces. Once it has gone, a piece is
// punched when its last storage goes. A GPU's allocation is paid for as a whole, and a borrowed block not at
// all.
//
// A segment from before a crash is inherited. Nobody knows which of its bytes are in use, so none is reused
// or punched, and it goes as a whole.
class Segment {
 public:
  Segment(SegmentId id, std::optional<PeerId> owner, SegmentFile file, Quota& quota, LimitCharge charge,
          Outbox& outbox, Recorder& recorder);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  // Throws ProtocolError if the pieces lie outside the file.
  [[nodiscard]] std::uint64_t bytes_in(proto::Pieces pieces) const;
  // False if the quota is short.
  [[nodiscard]] bool try_reserve(proto::Pieces pieces);
  // Takes back pieces that the owner has punched.
  void surrender(proto::Pieces pieces);

  // Throws ProtocolError unless the storage lies in reserved pieces.
  void occupy(const proto::StorageSpec& storage);
  void vacate(const proto::StorageSpec& storage);
  // For a storage that has gone, whose bytes stay occupied for good.
  void strand(const proto::StorageSpec& storage) { stranded_.push_back(storage); }

  // Makes a GPU's reserved segment ready for storages.
  void attach(base::SharedFd descriptor);
  void mark_sealed() { become(proto::SegmentState::sealed); }
  void disown();
  // For an inherited segment: its lender has come back, or its memory has been measured.
  void return_to(PeerId lender);
  void recharge(std::uint64_t bytes) { quota_charge_.resize(bytes); }

  // Sends the descriptor, unless the peer has had it.
  void share_with(PeerId peer);
  // For a peer that has the memory from a fork, or from before a crash.
  void note_user(PeerId peer);
  void note_mapped_by(PeerId peer) { informed_.insert(peer); }
  void unshare(PeerId peer);
  void forget(PeerId peer);
  // For a peer that page-locks parts of it, and so would go on seeing the old pages.
  void report_punches_to(PeerId peer) { pinners_.insert(peer); }

  [[nodiscard]] SegmentId id() const { return id_; }
  [[nodiscard]] bool is_inherited() const { return inherited_; }
  [[nodiscard]] const std::set<PeerId>& users() const { return users_; }
  [[nodiscard]] const SegmentFile& file() const { return file_; }
  [[nodiscard]] const Quota& quota() const { return quota_charge_.quota(); }
  [[nodiscard]] bool is_on_device() const { return file_.device != proto::host; }
  [[nodiscard]] bool is_pinned_by(PeerId peer) const { return pinners_.contains(peer); }
  [[nodiscard]] bool is_borrowed() const { return !file_.ipc_handle.empty(); }
  [[nodiscard]] bool is_sealed() const { return file_.state == proto::SegmentState::sealed; }
  [[nodiscard]] std::optional<PeerId> owner() const { return owner_; }
  // Reserved, but in no storage that the broker knows.
  [[nodiscard]] std::uint64_t unregistered_bytes() const;

 private:
  friend class journal::Saver;
  friend class journal::Restorer;

  void become(proto::SegmentState state);
  void occupy_pieces(const proto::StorageSpec& storage);
  void vacate_pieces(const proto::StorageSpec& storage);
  void reclaim_empty(proto::Pieces pieces);

  SegmentId id_;
  std::optional<PeerId> owner_;
  SegmentFile file_;
  Outbox& outbox_;
  Recorder& recorder_;
  QuotaCharge quota_charge_;
  LimitCharge limit_charge_;
  bool inherited_ = false;
  std::map<std::uint64_t, std::uint64_t> storages_in_piece_;  // Has every reserved piece.
  std::uint64_t occupied_bytes_ = 0;
  std::vector<proto::StorageSpec> stranded_;
  std::set<PeerId> users_;     // They may have storages in it.
  std::set<PeerId> informed_;  // They have it mapped.
  std::set<PeerId> pinners_;
};

}  // namespace tensorbus::core
