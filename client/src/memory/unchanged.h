#pragma once

#include <vector>

#include "client/src/codec/survey.h"

namespace tensorbus::detail {

// For each use, the sealed storage of `previous` that a snapshot can share in place of a copy, or null.
//
// A sealed segment is freed only whole. So a storage is shared only if at least half of its segment is, or
// else a few small weights would keep all of an old version's memory.
std::vector<SharedStorage> find_unchanged(const std::vector<StorageUse>& uses, const Value& previous,
                                          const StorageHome& home);

}  // namespace tensorbus::detail
