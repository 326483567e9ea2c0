#include "daemon/core/recorder.h"

#include "daemon/core/storages.h"

namespace tensorbus::core {

std::uint64_t Recorder::number_of(const SharedBundle& bundle) {
  constexpr std::size_t most_reused_bytes = 64 << 10;
  const bool is_snapshot = purpose_ == Purpose::snapshot;
  const bool is_new = is_snapshot ? in_snapshot_.insert(bundle->number).second : bundle->number == 0;
  if (!is_new) return bundle->number;
  if (!is_snapshot) bundle->number = new_number();
  auto& [number, storages, nodes, metadata, failed_attempts] = std::get<records::Bundle>(bundle_);
  number = bundle->number;
  bundle->write_storages(storages);
  nodes = bundle->nodes;
  metadata = bundle->metadata;
  failed_attempts = bundle->failed_attempts;
  add(bundle_);
  if (storages.size() + bundle->encoded_bytes() > most_reused_bytes) bundle_.emplace<records::Bundle>();
  return bundle->number;
}

std::string Recorder::name_of(const base::SharedFd& file) const {
  return file && names_ ? names_(*file) : "";
}

}  // namespace tensorbus::core
