#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "daemon/core/segments.h"

namespace tensorbus::core {

class Storages;

// Lives exactly as long as it has a hold.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  Storage(const proto::StorageSpec& spec, std::shared_ptr<Segment> segment, Storages& registry);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  [[nodiscard]] const proto::StorageSpec& spec() const { return state_.spec; }
  // Null if it has no bytes.
  [[nodiscard]] Segment* segment() const { return state_.segment.get(); }
  [[nodiscard]] bool is_borrowed() const { return state_.segment && state_.segment->is_borrowed(); }

  // These are for a meta storage. It keeps the real one that it is bound to.
  void grow(std::uint64_t least_bytes);
  [[nodiscard]] bool has_grown() const { return state_.has_grown; }
  void bind(std::shared_ptr<Storage> real);
  [[nodiscard]] const std::shared_ptr<Storage>& binding() const { return state_.binding; }

  // Only what no hold or bundle tells: its growth and its binding.
  void save(Recorder& recorder, bool is_gone = false) const;

 private:
  struct State {
    proto::StorageSpec spec;
    std::shared_ptr<Segment> segment;
    std::shared_ptr<Storage> binding{};
    bool has_grown = false;
  };

  Storages& registry_;
  State state_;
};

using Hold = std::shared_ptr<Storage>;

// A value that the broker keeps. The core never looks inside its encoding.
struct Bundle {
  std::vector<Hold> holds;
  std::string storages;  // As its sender wrote it. Empty if the broker made the bundle.
  std::string nodes;
  std::string metadata;
  mutable std::uint64_t number = 0;   // The journal's name for it, once it has one.
  std::uint32_t failed_attempts = 0;  // Of those that have leased it.

  // Zeros unless it has an envelope.
  [[nodiscard]] proto::CallKey call() const {
    return proto::Envelope::of(metadata).value_or(proto::Envelope()).call;
  }
  // With the sizes that they have now.
  void write_storages(std::string& table) const;
  [[nodiscard]] std::uint64_t bytes_of(StorageKind kind) const;
  [[nodiscard]] std::size_t encoded_bytes() const { return storages.size() + nodes.size() + metadata.size(); }
  // About what it takes of the broker's own memory, with the name, ticket or place in a queue that keeps it.
  [[nodiscard]] std::uint64_t weight() const { return 1024 + encoded_bytes() + 128 * holds.size(); }
};

// Is shown each bundle that something keeps, with a description of the keeper. It returns whether it wants
// that keeper's other bundles too.
using BundleVisitor = std::function<bool(const std::string& keeper, const Bundle& bundle)>;

// A request has a storage that its sender is not known to hold, and the fault may be another process's.
class UncountedStorage : public Error {
 public:
  UncountedStorage()
      : Error(ErrorCode::unavailable,
              "a tensor came from a channel whose shared memory some process has overwritten, and may be "
              "wrong") {}
};

// All storages, and the holds that connections have on them.
class Storages {
 public:
  // The size of the storages on one device.
  struct Usage {
    std::uint64_t live_bytes = 0;
    std::uint64_t borrowed_bytes = 0;  // Apart from those.
    std::uint64_t bound_bytes = 0;     // What meta storages keep.
  };

  Storages(Segments& segments, Outbox& outbox, Recorder& recorder)
      : segments_(segments), outbox_(outbox), recorder_(recorder) {}

  // Holds on the storages that a peer mentions. One that is new is registered, and the peer holds it too.
  // Throws ProtocolError or UncountedStorage for one that is known but not held by this peer.
  std::vector<Hold> admit(PeerId peer, std::span<const proto::StorageSpec> specs);
  // The same for one that can_admit() has passed.
  Hold admit(PeerId peer, const proto::StorageSpec& spec);
  // Whether the peer holds each, or could have made it.
  [[nodiscard]] bool can_admit(PeerId peer, std::span<const proto::StorageSpec> specs) const;
  // Any process at a board can falsify who took what there. So from now on this peer is not to blame if its
  // holds differ from what it thinks.
  void note_seated(PeerId peer);
  [[nodiscard]] bool was_seated(PeerId peer) const;
  // A peer is given a GPU's storages only once it has said that it sees that GPU, or has mentioned one of
  // them. So a value is never spent on a client that cannot open it.
  void note_device(PeerId peer, DeviceId device);
  [[nodiscard]] bool can_take(PeerId peer, const Bundle& bundle) const {
    return unseen(peer, bundle).empty();
  }
  // Refuses the call if its peer cannot take the bundle, and returns whether it did.
  bool refuse_unless_taken(Call call, const Bundle& bundle);
  // Answers the call with the bundles, and gives its peer their segments and a hold on their storages.
  void deliver(Call call, const Delivery& delivery);
  void add_holds(PeerId peer, std::span<const Hold> storages);
  void release(PeerId peer, proto::StorageId id, std::uint64_t count);
  void forget(PeerId peer);
  // The sealed segments of which a peer has let go of a storage, since the last call.
  std::set<SegmentId> take_released_segments() { return std::exchange(state_.released_segments, {}); }

  // Null if there is no such storage.
  [[nodiscard]] Hold find(proto::StorageId id) const;
  [[nodiscard]] bool is_held_by(PeerId peer, proto::StorageId id) const;
  [[nodiscard]] std::vector<Hold> held_by(PeerId peer) const;
  // Those of its storages that lie on a GPU, or in a segment that it has page-locked for one.
  [[nodiscard]] std::vector<Hold> in_reach_of_gpus(PeerId peer) const;
  [[nodiscard]] std::uint64_t bytes_held_by(PeerId peer, DeviceId device) const;
  [[nodiscard]] std::size_t count() const { return state_.all.size(); }
  [[nodiscard]] Usage usage(DeviceId device) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  friend class Storage;
  struct CountedHold {
    Hold storage;
    std::uint64_t count = 0;
  };
  struct PeerHolds {
    std::unordered_map<proto::StorageId, CountedHold, proto::IdHash> holds;
    std::map<DeviceId, std::uint64_t> bytes;
    std::set<DeviceId> seen;
    bool was_seated = false;
  };

  void check_may_hold_more(PeerId peer);
  void note_released(const Storage& storage);
  CountedHold& add_hold(PeerId peer, const Hold& storage);
  [[nodiscard]] std::vector<DeviceId> unseen(PeerId peer, const Bundle& bundle) const;
  // The total that a storage with bytes counts in.
  std::uint64_t& total_for(const Storage& storage);
  static void record(Recorder& recorder, PeerId peer, const CountedHold& hold);

  struct State {
    std::unordered_map<proto::StorageId, Storage*, proto::IdHash> all;
    std::map<DeviceId, Usage> usage;
    std::unordered_map<PeerId, PeerHolds> peers;
    std::set<SegmentId> released_segments;
  };

  Segments& segments_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
