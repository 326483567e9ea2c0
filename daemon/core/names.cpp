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

bool is_sealed(const Hold& storage) {
  return storage->segment() == nullptr || storage->segment()->is_sealed();
}

bool has_no_memory(const Hold& storage) {
  return storage->segment() != nullptr && !storage->is_borrowed() && !storage->segment()->file().descriptor;
}

}  // namespace

void Names::put(Call call, const std::string& name, Stored stored, proto::RequestId claim) {
  if (stored.readonly && !std::ranges::all_of(stored.bundle->holds, is_sealed)) {
    throw base::invalid("the readonly name {} cannot have a storage that is not sealed", base::quote(name));
  }
  if (claim != 0 && yields(call, name, stored, claim)) return;
  LimitCharge charge = accounts_.charge(call.peer, Resource::kept_bytes, stored.bundle->weight());
  const auto named = state_.entries.try_emplace(name).first;
  Entry& entry = named->second;
  set_value(named, std::move(stored));
  entry.version = ++state_.last_version;
  entry.charge = std::move(charge);
  if (claim != 0 && entry.maker) state_.open_calls.erase(*std::exchange(entry.maker, std::nullopt));
  recorder_.add(records::Counters{.last_version = state_.last_version});
  record(recorder_, *named);
  if (claim == 0) {
    outbox_.answer(call, entry.version);
  } else {
    storages_.deliver(call, {{&entry.stored.bundle, 1}, entry.version});
  }
  serve(named);
}

bool Names::yields(Call call, const std::string& name, const Stored& stored, proto::RequestId claim) {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() || named->second.maker == Call{call.peer, claim}) return false;
  return try_answer(named, {call, {.tag = stored.tag}});
}

void Names::get(Call call, const std::string& name, GetOptions options) {
  LimitCharge charge = options.create ? accounts_.charge(call.peer, Resource::handles) : LimitCharge();
  const auto named = state_.entries.try_emplace(name).first;
  const bool wait = options.wait;
  Waiter waiter{call, std::move(options)};
  state_.open_calls.emplace(call, OpenCall{named, std::move(charge)});
  if (try_answer(named, waiter)) return;
  named->second.waiters.push_back(std::move(waiter));
  if (!wait) cancel(call);
}

void Names::remove(const std::string& name) {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() || !named->second.stored.bundle) throw no_such_name(name);
  set_value(named, {});
  named->second.charge = {};
  record(recorder_, *named);
  serve(named);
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
  if (!entry.stored.bundle && !entry.maker && entry.waiters.empty()) state_.entries.erase(named);
}

bool Names::try_answer(Entries::iterator named, const Waiter& waiter) {
  Entry& entry = named->second;
  const GetOptions& options = waiter.options;
  if (entry.stored.bundle && entry.version > options.newer_than &&
      (!options.tag || options.tag == entry.stored.tag)) {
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
  for (const auto& [name, entry] : state_.entries) {
    if (entry.stored.bundle) names.push_back({name, entry.version, &entry.stored});
  }
  return names;
}

void Names::visit(const BundleVisitor& visitor, std::size_t most) const {
  std::set<std::string_view> chosen;
  for (auto next = state_.by_size.rbegin(); next != state_.by_size.rend() && chosen.size() < most; ++next)
    chosen.insert(next->second);
  for (const std::string_view name : chosen)
    visitor(fmt::format("name {}", base::quote(name)), *state_.entries.at(std::string(name)).stored.bundle);
}

void Names::set_value(Entries::iterator named, Stored stored) {
  const auto key = [&] {
    const Bundle& bundle = *named->second.stored.bundle;
    return std::pair(bundle.bytes_of(StorageKind::cpu) + bundle.bytes_of(StorageKind::cuda),
                     std::string_view(named->first));
  };
  if (named->second.stored.bundle) state_.by_size.erase(key());
  named->second.stored = std::move(stored);
  if (named->second.stored.bundle) state_.by_size.insert(key());
}

void Names::record(Recorder& recorder, const Entries::value_type& named) {
  const auto& [stored, version, charge, maker, waiters] = named.second;
  const auto& [bundle, readonly, tag] = stored;
  recorder.add(records::Name{named.first, bundle ? version : 0, bundle ? recorder.number_of(bundle) : 0,
                             readonly, tag, charge.payer(), maker.value_or(Call())});
}

void Names::save(Recorder& recorder) const {
  // The entries give `open_calls` and `by_size` again.
  const auto& [entries, open_calls, last_version, by_size] = state_;
  recorder.add(records::Counters{.last_version = last_version});
  for (const auto& named : entries) {
    if (named.second.stored.bundle || named.second.maker) record(recorder, named);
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
    if (saved.bundle == 0) continue;
    SharedBundle bundle = restorer.bundle_at(saved.bundle);
    if (std::ranges::any_of(bundle->holds, has_no_memory)) {
      restorer.lost_names.push_back(name);
      serve(named);
      continue;
    }
    entry.charge = {restorer.limit_of(saved.payer, Resource::kept_bytes), bundle->weight()};
    set_value(named, {std::move(bundle), saved.readonly, saved.tag});
    entry.version = saved.version;
  }
}

}  // namespace tensorbus::core
