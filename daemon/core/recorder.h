#pragma once

#include <optional>
#include <span>
#include <string>

#include "daemon/core/outbox.h"

namespace tensorbus::core {

class Saver;
class Segment;
struct Restorer;

// What a name stands for.
struct Stored {
  SharedBundle bundle;
  bool readonly = false;
  std::optional<std::string> tag;
};

// A meta storage, and the real one that it is bound to.
using Binding = std::pair<proto::StorageSpec, proto::StorageSpec>;

// The numbers are part of the journal.
enum class ChannelState : std::uint8_t { open, finished, end_seen, deleted };

struct ChannelEnd {
  std::string name;
  std::uint64_t serial;
  ChannelState state;
  std::uint64_t capacity;
};

// Is told what must outlast a crash, before that takes effect. This one keeps nothing.
// An implementation must not call back into the core.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // These may refuse the change, by throwing Error. `token` is the request's.
  virtual void name_put(const std::string& /*name*/, std::uint64_t /*version*/, const Stored& /*stored*/,
                        proto::Id128 /*token*/) {}
  virtual void name_deleted(const std::string& /*name*/, proto::Id128 /*token*/) {}
  virtual void bound(std::span<const Binding> /*bindings*/) {}
  // It can take storages, or its facts have changed.
  virtual void segment_ready(const Segment& /*segment*/) {}

  // These never throw.
  virtual void segment_used(SegmentId /*segment*/, PeerId /*peer*/) {}
  virtual void segment_gone(SegmentId /*segment*/) {}
  virtual void unbound(proto::StorageId /*meta*/) {}
  virtual void grown(const proto::StorageSpec& /*meta*/) {}
  virtual void channel_ended(const ChannelEnd& /*end*/) {}
  virtual void peer_named(PeerId /*peer*/, const std::string& /*description*/) {}
};

}  // namespace tensorbus::core
