#pragma once

#include <map>
#include <vector>

#include "daemon/server/session.h"

namespace tensorbus::server {

// All sessions, and which of them have changes that are not recorded yet.
class Sessions {
 public:
  explicit Sessions(journal::Gatherer& recorder) : recorder_(recorder) {}

  Session& add(core::PeerId peer, const base::SharedFd& socket) {
    return all_.try_emplace(peer, peer, socket, recorder_, changed_).first->second;
  }

  void remove(core::PeerId peer) {
    all_.erase(peer);
    recorder_.batch().add_gone_sessions(peer);
  }

  // Null if there is none.
  Session* find(core::PeerId peer) {
    const auto found = all_.find(peer);
    return found == all_.end() ? nullptr : &found->second;
  }

  std::map<core::PeerId, Session>& all() { return all_; }

  void record_changes() {
    for (const core::PeerId peer : changed_) {
      if (Session* session = find(peer)) session->record_changes();
    }
    changed_.clear();
  }

  void save(journal::Gatherer& recorder) const {
    for (const auto& [peer, session] : all_) session.save(recorder);
  }

 private:
  journal::Gatherer& recorder_;
  std::vector<core::PeerId> changed_;
  std::map<core::PeerId, Session> all_;
};

}  // namespace tensorbus::server
