#include "daemon/core/names.h"

#include <algorithm>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/by_peer.h"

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
  recorder_.name_put(name, last_version_ + 1, stored, token);
  const auto named = entries_.try_emplace(name).first;
  Entry& entry = named->second;
  if (!entry.stored.bundle) ++count_;
  entry.stored = std::move(stored);
  entry.version = ++last_version_;
  entry.charge = std::move(charge);
  if (claim != 0 && entry.maker) open_calls_.erase(*std::exchange(entry.maker, std::nullopt));
  if (claim == 0) {
    outbox_.answer(call, entry.version);
  } else {
    storages_.deliver(call, {{&entry.stored.bundle, 1}, entry.version});
  }
  serve(named);
}

bool Names::yields(Call call, const std::string& name, const Stored& stored, proto::RequestId claim) {
  const auto named = entries_.find(name);
  if (named == entries_.end() || named->second.maker == Call{call.peer, claim}) return false;
  return try_answer(named->second, {call, {.tag = stored.tag}});
}

void Names::get(Call call, const std::string& name, GetOptions options) {
  LimitCharge charge = options.create ? accounts_.charge(call.peer, Resource::handles) : LimitCharge();
  const auto named = entries_.try_emplace(name).first;
  const bool wait = options.wait;
  Waiter waiter{call, std::move(options)};
  open_calls_.emplace(call, OpenCall{named, std::move(charge)});
  if (try_answer(named->second, waiter)) return;
  named->second.waiters.push_back(std::move(waiter));
  if (!wait) cancel(call);
}

void Names::remove(const std::string& name, proto::Id128 token) {
  const auto named = entries_.find(name);
  if (named == entries_.end() || !named->second.stored.bundle) throw no_such_name(name);
  recorder_.name_deleted(name, token);
  named->second.stored = {};
  named->second.charge = {};
  --count_;
  serve(named);
}

void Names::cancel(Call call) {
  const auto open = open_calls_.extract(call);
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
  while (!of_peer(open_calls_, peer).empty()) cancel(of_peer(open_calls_, peer).begin()->first);
}

void Names::serve(Entries::iterator named) {
  Entry& entry = named->second;
  entry.waiters.remove_if([&](const Waiter& waiter) { return try_answer(entry, waiter); });
  if (!entry.stored.bundle && !entry.maker && entry.waiters.empty()) entries_.erase(named);
}

bool Names::try_answer(Entry& entry, const Waiter& waiter) {
  const GetOptions& options = waiter.options;
  if (entry.stored.bundle && entry.version > options.newer_than &&
      (!options.tag || options.tag == entry.stored.tag)) {
    open_calls_.erase(waiter.call);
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
  for (const auto& [name, entry] : entries_) {
    if (entry.stored.bundle) names.push_back({name, entry.version, &entry.stored});
  }
  return names;
}

void Names::visit(const BundleVisitor& visitor) const {
  for (const Info& info : list())
    visitor(fmt::format("name {}", base::quote(info.name)), *info.stored->bundle);
}

}  // namespace tensorbus::core
