#pragma once

#include <set>
#include <span>

#include "client/src/cuda/lender.h"
#include "client/src/link/link.h"
#include "client/src/memory/arena.h"
#include "client/src/memory/gpu_arena.h"
#include "client/src/memory/segment_table.h"
#include "client/src/memory/storage_table.h"
#include "client/src/memory/unmapper.h"
#include "client/src/value/storage_state.h"

namespace tensorbus::detail {

// What one connection has of its broker's memory. Its members each keep one table, and its functions are the
// steps that change several of those at once. Only make_addresses_free() waits.
struct Memory {
  Memory(Link& its_link, StorageHome& its_home) : link(its_link), home(its_home) {}

  // The one object of this id, with `holds` more. Its segment must have been checked.
  SharedStorage obtain(const proto::StorageSpec& spec, std::uint64_t holds = 0) REQUIRES(connection_lock);
  // For the storages of a request. The lock must be kept from now until that has been posted.
  void note_sent(std::span<const SharedStorage> mentioned) REQUIRES(connection_lock);
  // For storages that have gone into a lane. The next holder of another process's storage is in a hurry to
  // release it, and this one need not be.
  void note_passed_on(std::span<const SharedStorage> sent) const REQUIRES(connection_lock);
  void note_dropped(proto::StorageId id) REQUIRES(connection_lock);
  // Gives up the holds that came with a reply. Its values go back to the handle `source`, unless that is 0.
  void decline(wire::Reply& reply, proto::HandleId source) REQUIRES(connection_lock);
  void queue_releases() REQUIRES(connection_lock);
  // For a call that makes no request for them to ride with.
  void send_releases_if_many() REQUIRES(connection_lock);

  void free_block(const Arena::Block& block) REQUIRES(connection_lock);
  // False if the storage is no loan of this process's.
  bool end_loan(proto::StorageId id) REQUIRES(connection_lock);
  // Tells the broker that a segment takes no more storages.
  void disown(proto::SegmentId segment) REQUIRES(connection_lock);
  // The same for one that has no storage left, which it also unmaps.
  void give_up(proto::SegmentId segment) REQUIRES(connection_lock);
  // Unmaps every segment that has no storage of this process, whoever owns it. It releases the lock.
  void make_addresses_free() REQUIRES(connection_lock);

  void after_fork_in_child() REQUIRES(connection_lock);

  Link& link;
  StorageHome& home;
  Releases releases GUARDED_BY(connection_lock);
  StorageTable storages GUARDED_BY(connection_lock){releases};
  SegmentTable segments GUARDED_BY(connection_lock);
  Arena arena GUARDED_BY(connection_lock);
  Unmapper unmapper{link, segments, arena};
  GpuArena gpu_arena GUARDED_BY(connection_lock);
  cuda::Lender lender GUARDED_BY(connection_lock);
  // The files of segments in the making, which a forked child closes.
  std::set<base::Fd*> unfinished_files GUARDED_BY(connection_lock);
};

}  // namespace tensorbus::detail
