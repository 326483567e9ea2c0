#include "daemon/core/registry.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/errors.h"
#include "base/text.h"
#include "daemon/core/evictor.h"
#include "daemon/core/restorer.h"

namespace tensorbus::core {

namespace {

void keep_largest(std::vector<Registry::Holder>& holders, std::size_t most) {
  std::ranges::sort(holders, std::greater<>(), &Registry::Holder::bytes);
  holders.resize(std::min(most, holders.size()));
}

}  // namespace

Registry::Registry(QuotaLimits quota, ClientLimits client_limits, Outbox& outbox, Recorder& recorder)
    : recorder_(recorder),
      peers_(recorder),
      accounts_(client_limits),
      segments_(quota,
                {[this, &outbox](DeviceId device, std::uint64_t bytes) {
                   evict_to_free(names_, device, bytes, outbox);
                 },
                 [this](DeviceId device) { return describe_largest_holders(device); }},
                accounts_, outbox, recorder),
      storages_(segments_, outbox, recorder),
      names_(storages_, accounts_, outbox, recorder),
      channels_({storages_, accounts_, outbox, recorder}, peers_,
                std::min(proto::max_backlog_bytes, quota.host_bytes / 8)),
      tickets_(storages_, accounts_, recorder),
      bindings_(segments_, storages_, outbox),
      grace_holds_(recorder) {}

void Registry::fork(PeerId parent, PeerId child, std::span<const Hold> storages,
                    std::span<const HandleId> handles) {
  Peers::Peer like_its_parent = peers_.at(parent);
  like_its_parent.id = child;
  if (!like_its_parent.description.starts_with("a child of "))
    like_its_parent.description.insert(0, "a child of ");
  peers_.introduce(like_its_parent);
  storages_.add_holds(child, storages);
  for (const HandleId handle : handles) channels_.inherit({parent, handle}, child);
}

void Registry::dismiss(PeerId peer) {
  names_.forget(peer);
  channels_.forget(peer);
  bindings_.forget(peer);
}

void Registry::drop(PeerId peer, Time now) {
  if (const auto known = peers_.all().find(peer); known != peers_.all().end())
    grace_holds_.add(peer, known->second.description, storages_.in_reach_of_gpus(peer), now + longest_grace);
  dismiss(peer);
  tickets_.forget(peer, now);
  segments_.forget(peer);
  storages_.forget(peer);
  accounts_.forget(peer);
  peers_.forget(peer);
}

void Registry::cancel(Call call) {
  names_.cancel(call);
  channels_.cancel(call);
  bindings_.cancel(call);
}

void Registry::advance(Time now) {
  names_.advance(now);
  tickets_.advance(now);
  grace_holds_.advance(now);
  segments_.advance(now, grace_holds_.devices());
  bindings_.advance(now);
  channels_.advance(now);
}

std::optional<Time> Registry::next_deadline() const {
  return earliest({tickets_.next_deadline(), segments_.next_deadline(), bindings_.next_deadline(),
                   grace_holds_.next_deadline(), channels_.boards().next_deadline()});
}

bool Registry::keeps_nothing() const {
  return names_.count() == 0 && channels_.empty() && tickets_.count() == 0;
}

// Shows a storage once for each name, channel, topic or grace hold that keeps it, and once for all tickets.
std::set<std::string> Registry::visit_kept_storages(const HoldVisitor& visitor,
                                                    std::size_t most_values) const {
  std::set<std::string> cut_short;
  std::string current_keeper;
  std::size_t values = 0;
  std::unordered_set<const Storage*> seen;
  const BundleVisitor visit_bundle = [&](const std::string& keeper, const Bundle& bundle) {
    if (keeper != current_keeper) {
      current_keeper = keeper;
      values = 0;
      seen = decltype(seen)();
    }
    if (values++ == most_values) {
      cut_short.insert(keeper);
      return false;
    }
    for (const Hold& storage : bundle.holds) {
      if (seen.insert(storage.get()).second) visitor(keeper, storage->spec());
    }
    return true;
  };
  names_.visit(visit_bundle, most_values);
  channels_.listing().visit(visit_bundle);
  tickets_.visit(visit_bundle);
  grace_holds_.visit(visit_bundle);
  return cut_short;
}

std::vector<Registry::Holder> Registry::largest_holders(DeviceId device, std::size_t most,
                                                        std::size_t most_values) const {
  std::vector<Holder> holders;
  const auto count = [&](const std::string& keeper, const proto::StorageSpec& storage) {
    if (holders.empty() || holders.back().description != keeper) holders.push_back({keeper});
    if (storage.device == device) holders.back().bytes += storage.real_bytes();
  };
  const std::set<std::string> cut_short = visit_kept_storages(count, most_values);
  for (Holder& holder : holders) holder.has_more = cut_short.contains(holder.description);
  for (const auto& [peer, known] : peers_.all())
    holders.push_back({known.description, bytes_of(peer, device)});
  holders.push_back({"materialized meta storages", storages_.usage(device).bound_bytes});
  std::erase_if(holders, [](const Holder& holder) { return holder.bytes == 0; });
  keep_largest(holders, most);
  return holders;
}

std::vector<Registry::Holder> Registry::largest_peers(std::size_t most) const {
  std::vector<Holder> holders;
  for (const auto& [peer, known] : peers_.all()) {
    Holder& holder = holders.emplace_back(Holder{.description = known.description, .peer = peer});
    for (const auto& [device, quota] : segments_.quotas()) holder.bytes += bytes_of(peer, device);
  }
  keep_largest(holders, most);
  return holders;
}

std::uint64_t Registry::bytes_of(PeerId peer, DeviceId device) const {
  return storages_.bytes_held_by(peer, device) + segments_.unregistered_bytes(peer, device);
}

std::vector<Registry::Holder> Registry::other_holders(PeerId asker,
                                                      std::span<const proto::StorageSpec> specs) const {
  std::unordered_multimap<proto::StorageId, std::uint32_t, proto::IdHash> indexes_of;
  for (std::uint32_t index = 0; index < specs.size(); ++index) indexes_of.emplace(specs[index].id, index);

  std::vector<Holder> holders;
  std::size_t entries = 0;
  const auto note = [&](const std::string& keeper, std::uint32_t index) {
    if (++entries > max_value_items)
      throw base::error(ErrorCode::unavailable, "there are too many holders to list");
    if (holders.empty() || holders.back().description != keeper) holders.push_back({keeper});
    holders.back().storages.push_back(index);
  };
  visit_kept_storages([&](const std::string& keeper, const proto::StorageSpec& storage) {
    for (auto [asked, end] = indexes_of.equal_range(storage.id); asked != end; ++asked)
      note(keeper, asked->second);
  });
  for (const auto& [peer, known] : peers_.all()) {
    for (const auto& [id, index] : indexes_of) {
      if (peer != asker && storages_.is_held_by(peer, id)) note(known.description, index);
    }
  }
  return holders;
}

std::string Registry::describe_largest_holders(DeviceId device) const {
  constexpr std::size_t most_in_a_message = 4;
  // A program may be refused again and again, and all others wait meanwhile.
  constexpr std::size_t most_values = 256;
  std::vector<std::string> parts;
  for (const Holder& holder : largest_holders(device, most_in_a_message, most_values)) {
    parts.push_back(fmt::format("{}: {}{}", holder.description, holder.has_more ? "at least " : "",
                                base::describe_bytes(holder.bytes)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

void Registry::save(Recorder& recorder) const {
  // Whatever is charged to a peer saves who pays, which gives the `accounts` again.
  const auto& [own_recorder, peers, accounts, segments, storages, names, channels, tickets, bindings,
               grace_holds] = *this;
  peers.save(recorder);
  segments.save(recorder);
  storages.save(recorder);
  names.save(recorder);
  channels.save(recorder);
  tickets.save(recorder);
  bindings.save(recorder);
  grace_holds.save(recorder);
}

void Registry::restore(Restorer& restorer) {
  recorder_.skip_numbers_to(restorer.saved.last_number);
  peers_.restore(restorer.saved);
  segments_.restore(restorer);
  storages_.restore(restorer);
  names_.restore(restorer);
  channels_.restore(restorer);
  tickets_.restore(restorer);
  grace_holds_.restore(restorer);
}

}  // namespace tensorbus::core
