#include "daemon/core/leases.h"

#include "daemon/core/restorer.h"

namespace tensorbus::core {

void Leases::add(Key key, Lease lease) {
  record(recorder_, key, &all_.insert_or_assign(key, std::move(lease)).first->second);
}

std::optional<Leases::Lease> Leases::end(Key key) {
  auto ended = all_.extract(key);
  if (ended.empty()) return std::nullopt;
  record(recorder_, key, nullptr);
  return std::move(ended.mapped());
}

void Leases::clear() {
  while (!all_.empty()) end(all_.begin()->first);
}

void Leases::record(Recorder& recorder, Key key, const Lease* lease) {
  const auto& [handle, receive] = key;
  if (lease == nullptr) return recorder.add(records::Lease{{handle.first, receive}});
  const auto& [value, most_attempts] = *lease;
  recorder.add(records::Lease{{handle.first, receive},
                              handle.second,
                              recorder.number_of(value.bundle),
                              value.charge.payer(),
                              most_attempts});
}

void Leases::save(Recorder& recorder) const {
  for (const auto& [key, lease] : all_) record(recorder, key, &lease);
}

void Leases::restore(Restorer& restorer, const records::Lease& saved) {
  const SharedBundle bundle = restorer.bundle_at(saved.bundle);
  add({{saved.receive.peer, saved.handle}, saved.receive.request},
      {{bundle, {restorer.limit_of(saved.payer, Resource::queued_bytes), bundle->weight()}},
       saved.most_attempts});
}

}  // namespace tensorbus::core
