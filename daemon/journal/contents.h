#pragma once

#include <map>

#include "daemon/core/snapshot.h"
#include "daemon/journal/records.pb.h"

namespace tensorbus::journal {

// What a journal comes to: the core's snapshot, and the same for the server's records. Its calls throw
// ProtocolError for records that cannot be true.
struct Contents {
  // It takes the records' contents over.
  void apply(Changes& changes);
  // Cuts each session's lists and strings down to what is left of them. Call it after the last apply().
  void finish();

  core::Snapshot core;
  std::map<core::PeerId, Session> sessions;
  std::map<core::Call, WaitingCall> calls;
  std::map<core::PeerId, File> marks;
  std::map<std::uint64_t, File> pipes;
};

}  // namespace tensorbus::journal
