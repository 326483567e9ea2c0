#include "daemon/core/names.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"
#include "daemon/core/restorer.h"
#include "daemon/core/saver.h"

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

}  // namespace

void Names::put(Call call, const std::string& name, Stored stored, proto::RequestId claim,
                proto::Id128 token) {
  if (stored.readonly && !std::ranges::all_of(stored.bundle->holds, is_sealed)) {
    throw base::invalid("the readonly name {} cannot have a storage that is not sealed", base::quote(name));
  }
  if (claim != 0 && yields(call, name, stored, claim)) return;
  LimitCharge charge = accounts_.charge(call.peer, Resource::kept_bytes, stored.bundle->weight());
  recorder_.name_put(name, state_.last_version + 1, stored, token);
  const auto named = state_.entries.try_emplace(name).first;
  Entry& entry = named->second;
  if (!entry.stored.bundle) ++state_.count;
  entry.stored = std::move(stored);
  entry.version = ++state_.last_version;
  entry.charge = std::move(charge);
  if (claim != 0 && entry.maker) state_.open_calls.erase(*std::exchange(entry.maker, std::nullopt));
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
  return try_answer(named->second, {call, {.tag = stored.tag}});
}

void Names::get(Call call, const std::string& name, GetOptions options) {
  LimitCharge charge = options.create ? accounts_.charge(call.peer, Resource::handles) : LimitCharge();
  const auto named = state_.entries.try_emplace(name).first;
  const bool wait = options.wait;
  Waiter waiter{call, std::move(options)};
  state_.open_calls.emplace(call, OpenCall{named, std::move(charge)});
  if (try_answer(named->second, waiter)) return;
  named->second.waiters.push_back(std::move(waiter));
  if (!wait) cancel(call);
}

void Names::remove(const std::string& name, proto::Id128 token) {
  const auto named = state_.entries.find(name);
  if (named == state_.entries.end() || !named->second.stored.bundle) throw no_such_name(name);
  recorder_.name_deleted(name, token);
  named->second.stored = {};
  named->second.charge = {};
  --state_.count;
  serve(named);
}

void Names::cancel(Call call) {
  const auto open = state_.open_calls.extract(call);
  if (open.empty()) return;
  auto& [name, entry] = *open.mapped().named;
  if (entry.maker == call) {
    entry.maker.reset();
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
  entry.waiters.remove_if([&](const Waiter& waiter) { return try_answer(entry, waiter); });
  if (!entry.stored.bundle && !entry.maker && entry.waiters.empty()) state_.entries.erase(named);
}

bool Names::try_answer(Entry& entry, const Waiter& waiter) {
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

void Names::visit(const BundleVisitor& visitor) const {
  for (const Info& info : list())
    visitor(fmt::format("name {}", base::quote(info.name)), *info.stored->bundle);
}

void Names::save(Saver& saver) const {
  // The entries give `open_calls` and `count` again.
  const auto& [entries, open_calls, last_version, count] = state_;
  saver.counters().set_last_version(last_version);
  for (const auto& [name, entry] : entries) {
    const auto& [stored, version, charge, maker, waiters] = entry;
    journal::Record record = record_of(name, version, stored);
    record.mutable_name()->set_payer(charge.payer());
    if (stored.bundle) saver.write(record);
    if (!maker || !saver.is_upgrade()) continue;
    record.mutable_claim()->set_name(name);
    record.mutable_claim()->set_peer(maker->peer);
    record.mutable_claim()->set_request(maker->request);
    saver.write(record);
  }
}

void Names::restore(Restorer& restorer) {
  state_.last_version = restorer.saved.counters.last_version();
  for (const journal::Record& record : restorer.handed_over(journal::Record::kClaim)) {
    const Call maker{record.claim().peer(), record.claim().request()};
    const auto [named, is_new] = state_.entries.try_emplace(record.claim().name());
    check_record(is_new && !state_.open_calls.contains(maker), "claim");
    named->second.maker = maker;
    state_.open_calls.emplace(maker, OpenCall{named, {restorer.limit_of(maker.peer, Resource::handles), 1}});
  }
  for (auto& [name, saved] : restorer.saved.names) {
    SharedBundle bundle = restorer.bundle_of(*saved.mutable_bundle());
    if (!bundle) {
      restorer.lost_names.push_back(name);
      continue;
    }
    Entry& entry = state_.entries[name];
    entry.charge = {restorer.limit_of(saved.payer(), Resource::kept_bytes), bundle->weight()};
    entry.stored = {std::move(bundle), saved.readonly(),
                    saved.has_tag() ? std::optional(saved.tag()) : std::nullopt};
    entry.version = saved.version();
    ++state_.count;
  }
}

}  // namespace tensorbus::core
