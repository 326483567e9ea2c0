#include "daemon/core/names.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {
namespace {

Error no_such_name(const std::string& name) {
  return base::error(ErrorCode::not_found, "there is no value named {}", base::quote(name));
}

Error unmet(const std::string& name, const Names::GetOptions& options, bool exists) {
  if (options.create)
    return base::error(ErrorCode::timeout, "another caller is still making {}", base::quote(name));
  if (!exists) return no_such_name(name);
  return base::error(ErrorCode::timeout, "{} has no version newer than {}", base::quote(name),
                     options.newer_than);
}

// Whether the name has a value, or had one until it was evicted.
bool is_known(const Stored& stored) { return stored.bundle || stored.evictable; }

bool will_do(const Stored& stored, std::uint64_t version, const Names::GetOptions& options) {
  return stored.bundle && version > options.newer_than && (!options.tag || options.tag == stored.tag);
}

bool is_sealed(const Hold& storage) {
  return storage->segment() == nullptr || storage->segment()->is_sealed();
}

bool has_no_memory(const Hold& storage) {
  return storage->segment() != nullptr && !storage->is_borrowed() && !storage->segment()->file().descriptor;
}

}  // namespace

void Names::put(Call call, const std::string& name, Stored stored, Claim claim, Time now) {
  if (stored.evictable && !stored.readonly) throw base::invalid("only a readonly name can be evictable");
  if (stored.readonly && !std::ranges::all_of(stored.bundle->holds, is_sealed)) {
    throw base::invalid("the readonly name {} cannot have a storage that is not sealed", base::quote(name));
  }
  if (claim.request != 0 && yields(call, name, stored, claim)) return;
  LimitCharge charge = accounts_.charge(call.peer, Resource::kept_bytes, stored.bundle->weight());
  const auto named = state_.entries.try_emplace(name).first;
  Entry& entry = named->second;
  set_value(named, std::move(stored), now);
  entry.version = ++state_.last_version;
  entry.charge = std::move(charge);
  if (claim.request != 0 && entry.maker) state_.open_calls.erase(*std::exchange(entry.maker, std::nullopt));
  recorder_.add(records::Counters{.last_version = state_.last_version});
  record(recorder_, *named);
  if (claim.request == 0) {
    outbox_.answer(call, entry.version);
  } else {
    storages_.deliver(call, {{&entry.stored.bundle, 1}, entry.version});
  }
  serve(named);
}

bool Names::yields(Call call, const std::string& name, const Stored& stored, Claim claim) {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() ||
      !try_answer(named, {call, {.newer_than = claim.newer_than, .tag = stored.tag}}))
    return false;
  cancel({call.peer, claim.request});
  return true;
}

void Names::get(Call call, const std::string& name, GetOptions options, Time now) {
  LimitCharge charge = options.create ? accounts_.charge(call.peer, Resource::handles) : LimitCharge();
  const auto named = state_.entries.try_emplace(name).first;
  const bool wait = options.wait;
  // One that takes any device only looks at the value.
  if (!options.on_any_device && will_do(named->second.stored, named->second.version, options))
    note_use(named, now);
  Waiter waiter{call, std::move(options)};
  state_.open_calls.emplace(call, OpenCall{named, std::move(charge)});
  if (try_answer(named, waiter)) return;
  named->second.waiters.push_back(std::move(waiter));
  if (!wait) cancel(call);
}

void Names::remove(const std::string& name) {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() || !is_known(named->second.stored)) throw no_such_name(name);
  set_value(named, {}, {});
  named->second.charge = {};
  record(recorder_, *named);
  serve(named);
}

void Names::evict(const std::string& name) {
  const auto named = state_.entries.find(name);
  Stored remembered = named->second.stored;
  remembered.bundle = nullptr;
  set_value(named, std::move(remembered), named->second.last_used);
  named->second.charge = {};
  record(recorder_, *named);
  if (state_.evicted.size() > proto::max_remembered_evictions)
    remove(std::string(state_.evicted.begin()->second));
}

void Names::advance(Time now) {
  for (const SegmentId segment : storages_.take_released_segments()) {
    for (auto next = state_.by_segment.lower_bound({segment, {}});
         next != state_.by_segment.end() && next->first == segment; ++next) {
      note_use(state_.entries.find(std::string(next->second)), now);
    }
  }
}

void Names::note_use(Entries::iterator named, Time now) {
  auto& [name, entry] = *named;
  if (entry.stored.evictable) {
    state_.evictable.erase({entry.last_used, name});
    state_.evictable.emplace(now, name);
  }
  entry.last_used = now;
  record(recorder_, *named);
}

void Names::cancel(Call call) {
  const auto open = state_.open_calls.extract(call);
  if (open.empty()) return;
  auto& [name, entry] = *open.mapped().named;
  if (entry.maker == call) {
    entry.maker.reset();
    record(recorder_, *open.mapped().named);
  } else {
    const auto waiter = std::ranges::find(entry.waiters, call, &Waiter::call);
    outbox_.refuse(call, unmet(name, waiter->options, entry.stored.bundle != nullptr));
    entry.waiters.erase(waiter);
  }
  serve(open.mapped().named);
}

void Names::forget(PeerId peer) {
  // A waiter that takes over from a maker of the same peer is among these too, and is cancelled in its turn.
  while (!of_peer(state_.open_calls, peer).empty()) cancel(of_peer(state_.open_calls, peer).begin()->first);
}

void Names::serve(Entries::iterator named) {
  Entry& entry = named->second;
  entry.waiters.remove_if([&](const Waiter& waiter) { return try_answer(named, waiter); });
  if (!is_known(entry.stored) && !entry.maker && entry.waiters.empty()) state_.entries.erase(named);
}

bool Names::try_answer(Entries::iterator named, const Waiter& waiter) {
  Entry& entry = named->second;
  const GetOptions& options = waiter.options;
  if (will_do(entry.stored, entry.version, options)) {
    state_.open_calls.erase(waiter.call);
    if (options.on_any_device || !storages_.refuse_unless_taken(waiter.call, *entry.stored.bundle)) {
      storages_.deliver(
          waiter.call,
          {.bundles = {&entry.stored.bundle, 1}, .number = entry.version, .tag = entry.stored.tag});
    }
    return true;
  }
  if (!options.create || entry.maker) return false;
  entry.maker = waiter.call;
  record(recorder_, *named);
  outbox_.answer(waiter.call, 0);
  return true;
}

std::vector<Names::Info> Names::list() const {
  std::vector<Info> names;
  for (const auto& named : state_.entries) {
    if (named.second.stored.bundle) names.push_back(info_of(named));
  }
  return names;
}

std::optional<Names::Info> Names::find(const std::string& name) const {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() || !is_known(named->second.stored)) return std::nullopt;
  return info_of(*named);
}

std::vector<Names::Info> Names::evictable_by_last_use() const {
  std::vector<Info> names;
  names.reserve(state_.evictable.size());
  for (const auto& [last_used, name] : state_.evictable)
    names.push_back(info_of(*state_.entries.find(std::string(name))));
  return names;
}

Names::Info Names::info_of(const Entries::value_type& named) {
  const auto& [name, entry] = named;
  return {name, entry.stored.bundle ? entry.version : 0, &entry.stored, entry.last_used};
}

void Names::visit(const BundleVisitor& visitor, std::size_t most) const {
  std::set<std::string_view> chosen;
  for (auto next = state_.by_size.rbegin(); next != state_.by_size.rend() && chosen.size() < most; ++next)
    chosen.insert(next->second);
  for (const std::string_view name : chosen)
    visitor(fmt::format("name {}", base::quote(name)), *state_.entries.at(std::string(name)).stored.bundle);
}

void Names::set_value(Entries::iterator named, Stored stored, Time last_used) {
  index(*named, false);
  named->second.stored = std::move(stored);
  named->second.last_used = last_used;
  index(*named, true);
}

void Names::index(const Entries::value_type& named, bool is_added) {
  const auto change = [&](auto& names, auto key) {
    is_added ? void(names.emplace(key, named.first)) : void(names.erase({key, named.first}));
  };
  const Stored& stored = named.second.stored;
  if (stored.evictable) change(stored.bundle ? state_.evictable : state_.evicted, named.second.last_used);
  if (!stored.bundle) return;
  change(state_.by_size,
         stored.bundle->bytes_of(StorageKind::cpu) + stored.bundle->bytes_of(StorageKind::cuda));
  if (!stored.readonly) return;
  for (const Hold& storage : stored.bundle->holds) {
    if (storage->segment() != nullptr) change(state_.by_segment, storage->segment()->id());
  }
}

void Names::record(Recorder& recorder, const Entries::value_type& named) {
  const auto& [stored, version, last_used, charge, maker, waiters] = named.second;
  const auto& [bundle, readonly, tag, evictable, cache] = stored;
  recorder.add(records::Name{named.first, bundle ? version : 0, bundle ? recorder.number_of(bundle) : 0,
                             readonly, tag, charge.payer(), maker.value_or(Call()), evictable, cache,
                             last_used});
}

void Names::save(Recorder& recorder) const {
  // The entries give `open_calls` and the indexes again.
  const auto& [entries, open_calls, last_version, by_size, by_segment, evictable, evicted] = state_;
  recorder.add(records::Counters{.last_version = last_version});
  for (const auto& named : entries) {
    if (is_known(named.second.stored) || named.second.maker) record(recorder, named);
  }
}

void Names::restore(Restorer& restorer) {
  state_.last_version = restorer.saved.counters.last_version;
  for (const auto& [name, saved] : restorer.saved.names) {
    const auto named = state_.entries.try_emplace(name).first;
    Entry& entry = named->second;
    if (const Call maker = saved.maker; maker.peer != 0) {
      check_record(restorer.saved.peers.contains(maker.peer) && !state_.open_calls.contains(maker), "claim");
      entry.maker = maker;
      state_.open_calls.emplace(maker,
                                OpenCall{named, {restorer.limit_of(maker.peer, Resource::handles), 1}});
    }
    SharedBundle bundle = saved.bundle != 0 ? restorer.bundle_at(saved.bundle) : nullptr;
    if (bundle && std::ranges::any_of(bundle->holds, has_no_memory)) {
      restorer.lost_names.push_back(name);
      serve(named);
      continue;
    }
    if (bundle) entry.charge = {restorer.limit_of(saved.payer, Resource::kept_bytes), bundle->weight()};
    set_value(named, {std::move(bundle), saved.readonly, saved.tag, saved.evictable, saved.cache},
              saved.last_used);
    entry.version = saved.version;
  }
}

}  // namespace tensorbus::core
