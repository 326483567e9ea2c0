#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "daemon/core/accounts.h"
#include "daemon/core/quota.h"
#include "daemon/core/recorder.h"
#include "daemon/core/records.pb.h"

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
  void strand(const proto::StorageSpec& storage) { state_.stranded.push_back(storage); }

  // Makes a GPU's reserved segment ready for storages.
  void attach(base::SharedFd descriptor);
  void mark_sealed() { become(proto::SegmentState::sealed); }
  void disown();
  // For an inherited segment: its lender has come back, or its memory has been measured.
  void return_to(PeerId lender);
  void recharge(std::uint64_t bytes) { state_.quota_charge.resize(bytes); }

  // Sends the descriptor, unless the peer has had it.
  void share_with(PeerId peer);
  // For a peer that has the memory from a fork, or from before a crash.
  void note_user(PeerId peer);
  void note_mapped_by(PeerId peer) { state_.informed.insert(peer); }
  void unshare(PeerId peer);
  void forget(PeerId peer);
  // For a peer that page-locks parts of it, and so would go on seeing the old pages.
  void report_punches_to(PeerId peer) { state_.pinners.insert(peer); }

  [[nodiscard]] SegmentId id() const { return id_; }
  [[nodiscard]] bool is_inherited() const { return state_.inherited; }
  [[nodiscard]] const std::set<PeerId>& users() const { return state_.users; }
  [[nodiscard]] const SegmentFile& file() const { return state_.file; }
  [[nodiscard]] const Quota& quota() const { return state_.quota_charge.quota(); }
  [[nodiscard]] bool is_on_device() const { return state_.file.device != proto::host; }
  [[nodiscard]] bool is_pinned_by(PeerId peer) const { return state_.pinners.contains(peer); }
  [[nodiscard]] bool is_borrowed() const { return !state_.file.ipc_handle.empty(); }
  [[nodiscard]] bool is_sealed() const { return state_.file.state == proto::SegmentState::sealed; }
  [[nodiscard]] std::optional<PeerId> owner() const { return state_.owner; }
  // Reserved, but in no storage that the broker knows.
  [[nodiscard]] std::uint64_t unregistered_bytes() const;

  void save(Saver& saver) const;
  // A restored segment counts as inherited, unless an upgrade has handed over the rest of its state.
  void restore_as_inherited();
  void restore(Restorer& restorer, const journal::SegmentState& saved);

 private:
  void become(proto::SegmentState state);
  void occupy_pieces(const proto::StorageSpec& storage);
  void vacate_pieces(const proto::StorageSpec& storage);
  void reclaim_empty(proto::Pieces pieces);

  struct State {
    std::optional<PeerId> owner;
    SegmentFile file;
    QuotaCharge quota_charge;
    LimitCharge limit_charge;
    bool inherited = false;
    std::map<std::uint64_t, std::uint64_t> storages_in_piece{};  // Has every reserved piece.
    std::uint64_t occupied_bytes = 0;
    std::vector<proto::StorageSpec> stranded{};
    std::set<PeerId> users{};     // They may have storages in it.
    std::set<PeerId> informed{};  // They have it mapped.
    std::set<PeerId> pinners{};
  };

  SegmentId id_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
