#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/queue.h"
#include "daemon/core/records.pb.h"

namespace tensorbus::core {

// What a run of records comes to, once later ones have replaced earlier ones.
struct Snapshot {
  // Throws ProtocolError.
  void apply(journal::Record& record);

  journal::Start counters;
  std::map<PeerId, journal::Peer> peers;
  std::map<SegmentId, journal::Segment> segments;
  std::set<std::pair<SegmentId, PeerId>> uses;
  std::map<std::string, journal::Name> names;
  std::map<proto::StorageId, Binding> bindings;
  std::vector<std::string> grown;
  std::map<std::uint64_t, journal::End> ends;
  std::vector<std::pair<proto::Id128, std::uint64_t>> answers;  // By token, oldest first.
  // Those that count only in an upgrade, by kind.
  std::map<journal::Record::BodyCase, std::vector<journal::Record>> handed_over;
};

// What each class's restore() reads from, and with which it finds what the classes before it have built. It
// keeps all of that alive, so that nothing is freed before the broker is ready to act on it. Its calls throw
// ProtocolError for records that cannot be true.
struct Restorer {
  // The records of one kind that count only in an upgrade. None after a crash.
  std::span<journal::Record> handed_over(journal::Record::BodyCase kind);

  // These two are null if a segment is missing.
  Hold storage_of(const proto::StorageSpec& spec);
  SharedBundle bundle_of(wire::Bundle& bundle);
  std::vector<Hold> storages_in(const std::string& table);
  [[nodiscard]] const SharedBundle& bundle_at(std::uint64_t number) const;
  // Null unless the peer is still connected.
  [[nodiscard]] SharedLimit limit_of(PeerId peer, Resource resource) const;

  Snapshot saved;
  bool is_upgrade;
  Accounts& accounts;
  Storages& all_storages;
  // Whether the store has a peer's socket, and a segment's descriptor or null.
  std::function<bool(PeerId)> has_socket;
  std::function<base::SharedFd(SegmentId, proto::SegmentState)> segment_file;

  std::set<PeerId> connected{};
  std::set<PeerId> ghosts{};
  std::map<SegmentId, std::shared_ptr<Segment>> segments{};
  std::vector<Hold> storages{};
  std::vector<SharedBundle> bundles{};
  // To be watched again, once their sessions can be told.
  std::vector<HandleKey> watched{};
  // Those whose memory the store did not keep.
  std::vector<std::string> lost_names{};
};

// Throws "the journal has an impossible <what>".
void check_record(bool is_possible, const char* what);

}  // namespace tensorbus::core
