#pragma once

#include <unordered_map>

#include "client/src/meta/storage_part.h"

namespace tensorbus::meta {

// For a meta storage that is being sent. If it is a twin, its real storage keeps it from now on, because a
// receiver may still have it when a later message brings the twin again.
void keep_if_twin(StoragePart& meta);
// For a storage that dies.
void leave_twin_tables(StoragePart& storage);

}  // namespace tensorbus::meta

namespace tensorbus::detail {

// What lies behind a MetaConverter: the meta twin of each real storage. Thread-safe.
class TwinTable {
 public:
  TwinTable() = default;
  TwinTable(const TwinTable&) = delete;
  TwinTable& operator=(const TwinTable&) = delete;
  ~TwinTable();

  // The twin that `real` has, or else the candidate, which becomes its twin.
  meta::SharedStorage twin_of(meta::StoragePart& real, const meta::SharedStorage& candidate,
                              meta::StoragePart& candidates_part);
  [[nodiscard]] std::size_t size() const;

 private:
  friend void meta::keep_if_twin(meta::StoragePart& meta);
  friend void meta::leave_twin_tables(meta::StoragePart& storage);

  struct Twin {
    meta::StoragePart* part;
    std::weak_ptr<StorageState> storage;
    meta::SharedStorage kept{};
  };

  // The result may be the twin's last reference, so it must outlast the mutex's lock.
  meta::SharedStorage remove(meta::StoragePart* real);

  std::unordered_map<meta::StoragePart*, Twin> twins_;
};

}  // namespace tensorbus::detail
