#include "daemon/core/bindings.h"

#include <algorithm>
#include <limits>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::core {
namespace {

using base::describe_bytes;

std::string describe(DeviceId device) {
  return device == proto::host ? "cpu" : proto::describe_device(device);
}

void check_serves(const Storage& real, const Bindings::Want& want) {
  const proto::StorageSpec& spec = real.spec();
  if (spec.device == want.device && spec.bytes >= want.bytes) return;
  throw base::invalid(
      "cannot materialize a meta storage as {} bytes on {}: it is bound to {} bytes on {}, and a binding "
      "never changes",
      want.bytes, describe(want.device), spec.bytes, describe(spec.device));
}

// How long a stopped client can hold up the others. A running one clears memory several times faster.
std::chrono::seconds time_to_allocate(std::uint64_t bytes) {
  constexpr std::uint64_t most_gibibytes = 300;
  return std::chrono::seconds(3 + std::min(bytes >> 30, most_gibibytes));
}

std::uint64_t saturated_sum(std::uint64_t left, std::uint64_t right) {
  return left + std::min(right, std::numeric_limits<std::uint64_t>::max() - left);
}

}  // namespace

void Bindings::bind(Call call, std::vector<Want> wants, Time now) {
  for (const Want& want : wants) {
    const bool offers_meta = want.offer && want.offer->spec().kind == StorageKind::meta;
    if (want.meta->spec().kind != StorageKind::meta || offers_meta)
      throw base::invalid("only a meta storage can be bound, and only to a real one");
  }
  if (!try_bind(call, wants, now)) state_.waiting.emplace(call, std::move(wants));
}

bool Bindings::try_bind(Call call, const std::vector<Want>& wants, Time now) {
  const auto bundle = std::make_shared<Bundle>();
  std::vector<const Want*> unbound;
  for (const Want& want : wants) {
    const Hold& real = want.meta->binding() ? want.meta->binding() : want.offer;
    real ? check_serves(*real, want) : unbound.push_back(&want);
    bundle->holds.push_back(real ? real : want.meta);
  }
  const std::uint64_t bytes = checked_total(unbound);
  if (storages_.refuse_unless_taken(call, *bundle)) return true;
  if (std::ranges::any_of(unbound,
                          [&](const Want* want) { return state_.claimed.contains(want->meta.get()); }))
    return false;

  if (unbound.empty()) {
    take_offers(wants);
  } else {
    claim(call, unbound, now + time_to_allocate(bytes));
  }
  const SharedBundle answer = bundle;
  storages_.deliver(call, {.bundles = {&answer, 1}});
  return true;
}

void Bindings::take_offers(const std::vector<Want>& wants) {
  for (const Want& want : wants) {
    if (!want.meta->binding()) want.meta->bind(want.offer);
  }
}

std::uint64_t Bindings::checked_total(const std::vector<const Want*>& unbound) const {
  std::map<DeviceId, std::uint64_t> needed;
  for (const Want* want : unbound)
    needed[want->device] = saturated_sum(needed[want->device], want->meta->spec().bytes);
  std::uint64_t total = 0;
  for (const auto& [device, bytes] : needed) {
    const auto quota = segments_.quotas().find(device);
    if (quota != segments_.quotas().end() && bytes > quota->second.limit) {
      throw base::error(ErrorCode::out_of_memory, "cannot materialize {} on {}, where the whole quota is {}",
                        describe_bytes(bytes), describe(device), describe_bytes(quota->second.limit));
    }
    total = saturated_sum(total, bytes);
  }
  return total;
}

void Bindings::claim(Call call, const std::vector<const Want*>& unbound, Time expiry) {
  Claim& claim = state_.claims[call] = {{}, expiry};
  for (const Want* want : unbound) state_.claimed.insert(claim.storages.emplace_back(want->meta).get());
  state_.expiries.emplace(expiry, call);
}

void Bindings::cancel(Call call) {
  const auto ended = state_.claims.extract(call);
  if (ended.empty()) return;
  for (const Hold& storage : ended.mapped().storages) state_.claimed.erase(storage.get());
  state_.expiries.erase({ended.mapped().expiry, call});
  state_.a_claim_has_ended = true;
}

void Bindings::forget(PeerId peer) {
  const Call first{peer, 0};
  const Call end{peer + 1, 0};
  state_.waiting.erase(state_.waiting.lower_bound(first), state_.waiting.lower_bound(end));
  for (auto next = state_.claims.lower_bound(first); next != state_.claims.end() && next->first < end;)
    cancel(next++->first);
}

void Bindings::advance(Time now) {
  while (!state_.expiries.empty() && state_.expiries.begin()->first <= now)
    cancel(state_.expiries.begin()->second);
  if (!std::exchange(state_.a_claim_has_ended, false)) return;
  std::erase_if(state_.waiting, [&](const auto& waiter) {
    try {
      return try_bind(waiter.first, waiter.second, now);
    } catch (const Error& refusal) {
      outbox_.refuse(waiter.first, refusal);
      return true;
    }
  });
}

std::optional<Time> Bindings::next_deadline() const {
  if (state_.a_claim_has_ended && !state_.waiting.empty()) return Time();
  return state_.expiries.empty() ? std::nullopt : std::optional(state_.expiries.begin()->first);
}

// It writes nothing. A meta storage saves its own binding, and the claims may end, since nothing rests on
// them.
void Bindings::save(Recorder& /*recorder*/) const {
  [[maybe_unused]] const auto& [claims, claimed, expiries, waiting, a_claim_has_ended] = state_;
}

}  // namespace tensorbus::core
