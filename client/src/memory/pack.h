#pragma once

#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

#include "client/src/memory/memory.h"

// What sending does to a value's storages: which are shared as they are, and which are copied.
namespace tensorbus::detail {

// Writes the value into `bundle`, after copying to the bus what the options say must be. By then, the writes
// that were queued on the options' stream are in place. Returns the storages that the bundle names, in its
// order. They must live until it has been posted. `previous` is as in SealOptions.
std::vector<SharedStorage> pack(Memory& memory, const Value& value, const PutOptions& options,
                                wire::Bundle& bundle, const Value* previous = nullptr)
    EXCLUDES(connection_lock);

// A meta storage is never copied. This gives the storage itself, or its proxy if it is not of this broker.
SharedStorage meta_at(Memory& memory, StorageState& meta) EXCLUDES(connection_lock);

}  // namespace tensorbus::detail
