#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/core/bindings.h"
#include "daemon/core/channels.h"
#include "daemon/core/gpu_grace_holds.h"
#include "daemon/core/names.h"
#include "daemon/core/tickets.h"

namespace tensorbus::core {

// Everything that the broker knows, and what concerns more than one part of it.
class Registry {
 public:
  struct Holder {
    std::string description;
    std::uint64_t bytes = 0;
    std::vector<std::uint32_t> storages{};
    bool has_more = false;  // Than has been counted.
    PeerId peer = 0;        // Only largest_peers() sets it.
  };

  Registry(QuotaLimits quota, ClientLimits client_limits, Outbox& outbox, Recorder& recorder);

  Peers& peers() { return peers_; }
  Accounts& accounts() { return accounts_; }
  Segments& segments() { return segments_; }
  Storages& storages() { return storages_; }
  Names& names() { return names_; }
  Channels& channels() { return channels_; }
  Tickets& tickets() { return tickets_; }
  Bindings& bindings() { return bindings_; }
  GpuGraceHolds& grace_holds() { return grace_holds_; }

  // The child gets one hold on each storage, and a copy of each handle.
  void fork(PeerId parent, PeerId child, std::span<const Hold> storages, std::span<const HandleId> handles);
  // Ends the peer's waits and handles. It keeps its holds, because it may still be using the bytes.
  void dismiss(PeerId peer);
  // The one way out, whatever became of the peer. Its holds on what a GPU can touch become a grace hold.
  void drop(PeerId peer, Time now);
  void cancel(Call call);

  // Does what is due by now. Call it after each batch of requests, and at next_deadline().
  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  [[nodiscard]] std::size_t peer_count() const { return peers_.all().size(); }
  [[nodiscard]] bool keeps_nothing() const;
  // Of one device's memory, largest first. A storage counts once for each of its holders. It looks at no
  // more than `most_values` of the names, of the tickets, and of each channel's values.
  [[nodiscard]] std::vector<Holder> largest_holders(DeviceId device, std::size_t most,
                                                    std::size_t most_values = SIZE_MAX) const;
  // By what they hold on all devices, largest first.
  [[nodiscard]] std::vector<Holder> largest_peers(std::size_t most) const;
  // Who else holds these storages. Holder::storages has indexes into `specs`.
  [[nodiscard]] std::vector<Holder> other_holders(PeerId asker,
                                                  std::span<const proto::StorageSpec> specs) const;

  void save(Recorder& recorder) const;
  // For an empty registry.
  void restore(Restorer& restorer);

 private:
  using HoldVisitor = std::function<void(const std::string& keeper, const proto::StorageSpec& storage)>;

  // Returns the keepers of which it has passed over some values.
  std::set<std::string> visit_kept_storages(const HoldVisitor& visitor,
                                            std::size_t most_values = SIZE_MAX) const;
  [[nodiscard]] std::uint64_t bytes_of(PeerId peer, DeviceId device) const;
  [[nodiscard]] std::string describe_largest_holders(DeviceId device) const;

  Recorder& recorder_;
  // A part holds things of the parts above it, so it is destroyed before them.
  Peers peers_;
  Accounts accounts_;
  Segments segments_;
  Storages storages_;
  Names names_;
  Channels channels_;
  Tickets tickets_;
  Bindings bindings_;
  GpuGraceHolds grace_holds_;
};

}  // namespace tensorbus::core
