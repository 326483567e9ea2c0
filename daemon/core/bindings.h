#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// Binds meta storages to real ones. Only clients can allocate, so one of them at a time has a claim on a
// storage that is not bound yet. A claim saves quota, and nothing rests on it: the first offer wins.
class Bindings {
 public:
  struct Want {
    Hold meta;
    std::uint64_t bytes = 0;
    DeviceId device;
    Hold offer{};  // Null in a caller's first call.
  };

  Bindings(const Segments& segments, Storages& storages, Outbox& outbox)
      : segments_(segments), storages_(storages), outbox_(outbox) {}

  // If each storage is bound or has an offer, binds them all, and delivers the real ones. Otherwise it waits
  // out other claims, claims the unbound storages, and delivers those as they are.
  void bind(Call call, std::vector<Want> wants, Time now);
  // Ends the claim that this call won.
  void cancel(Call call);
  void forget(PeerId peer);

  void advance(Time now);
  [[nodiscard]] std::optional<Time> next_deadline() const;

  void save(Recorder& recorder) const;

 private:
  struct Claim {
    std::vector<Hold> storages;
    Time expiry;
  };

  // False if the call must wait.
  bool try_bind(Call call, const std::vector<Want>& wants, Time now);
  // Throws out_of_memory if no quota could ever hold them.
  [[nodiscard]] std::uint64_t checked_total(const std::vector<const Want*>& unbound) const;
  static void take_offers(const std::vector<Want>& wants);
  void claim(Call call, const std::vector<const Want*>& unbound, Time expiry);

  struct State {
    std::map<Call, Claim> claims;
    std::set<const Storage*> claimed;
    std::set<std::pair<Time, Call>> expiries;
    std::map<Call, std::vector<Want>> waiting;
    bool a_claim_has_ended = false;
  };

  const Segments& segments_;
  Storages& storages_;
  Outbox& outbox_;
  State state_;
};

}  // namespace tensorbus::core
