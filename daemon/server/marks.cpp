#include "daemon/server/marks.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "daemon/core/restorer.h"
#include "proto/protocol_error.h"

namespace tensorbus::server {
namespace {

bool is_mapped(const base::Fd& mark) {
  return fcntl(mark.get(), F_ADD_SEALS, F_SEAL_WRITE) != 0 && errno == EBUSY;
}

}  // namespace

void Marks::check(const base::Fd& file) {
  struct stat status {};
  // The last broker may have looked at it, and died before it committed that.
  if ((fcntl(file.get(), F_GET_SEALS) & ~F_SEAL_WRITE) != F_SEAL_GROW || fstat(file.get(), &status) != 0 ||
      status.st_size != 0) {
    throw proto::ProtocolError("a mark must be an empty memfd that cannot grow");
  }
}

void Marks::add(core::PeerId peer, base::SharedFd mark) {
  marks_[peer].file = std::move(mark);
  record(recorder_, peer);
}

void Marks::on_hang_up(core::PeerId peer, core::Time now) {
  constexpr std::chrono::milliseconds longest_pause{1000};
  const auto found = marks_.find(peer);
  if (found == marks_.end()) return registry_.drop(peer, now);
  Mark& mark = found->second;
  if (is_mapped(*mark.file)) {
    registry_.dismiss(peer);
    next_looks_.emplace(now + mark.pause, peer);
    mark.pause = std::min(2 * mark.pause, longest_pause);
    return;
  }
  marks_.erase(found);
  record(recorder_, peer);
  registry_.drop(peer, now);
}

void Marks::keep_without_socket(core::PeerId peer, core::Time now) {
  registry_.dismiss(peer);
  if (marks_.contains(peer)) next_looks_.emplace(now, peer);
}

void Marks::advance(core::Time now) {
  while (!next_looks_.empty() && next_looks_.begin()->first <= now)
    on_hang_up(next_looks_.extract(next_looks_.begin()).value().second, now);
}

std::optional<core::Time> Marks::next_deadline() const {
  return next_looks_.empty() ? std::nullopt : std::optional(next_looks_.begin()->first);
}

void Marks::record(journal::Gatherer& recorder, core::PeerId peer) const {
  journal::File& saved = *recorder.batch().add_marks();
  saved.set_number(peer);
  if (const auto found = marks_.find(peer); found != marks_.end())
    saved.set_name(recorder.name_of(found->second.file));
}

void Marks::save(journal::Gatherer& recorder) const {
  for (const auto& [peer, mark] : marks_) record(recorder, peer);
}

void Marks::restore(core::Restorer& restorer, const journal::Contents& contents) {
  for (const auto& [peer, saved] : contents.marks) {
    if (base::SharedFd file = restorer.file_named(saved.name())) add(peer, std::move(file));
  }
}

}  // namespace tensorbus::server
