#pragma once

#include <vector>

#include <tensorbus/options.h>

#include "client/src/codec/survey.h"

// What sending does to a value's bytes: which storages are shared as they are, and which are copied.
namespace tensorbus::detail {

bool must_copy(const StorageState& storage, const Connection& connection, const PutOptions& options);

// The storage on the bus that stands for each use. By the time that it returns, the writes that were queued
// on the options' stream are in place. Call it without the connection's lock.
std::vector<SharedStorage> bring_to_bus(Connection& connection, const std::vector<StorageUse>& uses,
                                        const PutOptions& options);

}  // namespace tensorbus::detail
