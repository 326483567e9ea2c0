#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "daemon/core/outbox.h"
#include "daemon/core/quota.h"
#include "proto/limits.h"
#include "proto/segment_file.h"

namespace tensorbus::core {

// One memfd, and which of its pieces are paid for. It lives while it has an owner or a storage.
// An owner reuses and punches its own pieces. Once it has gone, a piece is punched when its last storage
// goes.
class Segment {
 public:
  struct File {
    proto::SharedFd descriptor;
    std::uint64_t bytes = 0;
    proto::SegmentState state = proto::SegmentState::writable;
  };

  Segment(SegmentId id, PeerId owner, File file, Quota& quota, Outbox& outbox);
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

  void mark_sealed() { file_.state = proto::SegmentState::sealed; }
  void disown();

  // Sends the descriptor, unless the peer has had it.
  void share_with(PeerId peer);
  void unshare(PeerId peer) { informed_.erase(peer); }

  [[nodiscard]] const File& file() const { return file_; }
  [[nodiscard]] bool is_sealed() const { return file_.state == proto::SegmentState::sealed; }
  [[nodiscard]] std::optional<PeerId> owner() const { return owner_; }
  // Reserved, but in no storage that the broker knows.
  [[nodiscard]] std::uint64_t unregistered_bytes() const;

 private:
  void reclaim_empty(proto::Pieces pieces);

  SegmentId id_;
  std::optional<PeerId> owner_;
  File file_;
  Outbox& outbox_;
  Charge charge_;
  std::map<std::uint64_t, std::uint64_t> storages_in_piece_;  // Has every reserved piece.
  std::uint64_t occupied_bytes_ = 0;
  std::set<PeerId> informed_;
};

}  // namespace tensorbus::core
