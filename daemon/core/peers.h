#pragma once

#include <map>
#include <string>

#include "daemon/core/recorder.h"
#include "daemon/core/snapshot.h"

namespace tensorbus::core {

// How each client appears in listings and errors.
class Peers {
 public:
  using Peer = records::Peer;

  explicit Peers(Recorder& recorder) : recorder_(recorder) {}

  // Adds the peer, or changes it.
  void introduce(const Peer& peer) { recorder_.add(all_[peer.id] = peer); }
  void forget(PeerId peer) {
    all_.erase(peer);
    recorder_.add(records::GonePeer{peer});
  }

  [[nodiscard]] const std::map<PeerId, Peer>& all() const { return all_; }
  [[nodiscard]] const Peer& at(PeerId peer) const { return all_.at(peer); }

  void save(Recorder& recorder) const {
    for (const auto& [id, peer] : all_) recorder.add(peer);
  }
  void restore(const Snapshot& saved) { all_ = saved.peers; }

 private:
  Recorder& recorder_;
  std::map<PeerId, Peer> all_;
};

}  // namespace tensorbus::core
