#pragma once

#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

#include "client/src/value/state.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// Writes the value into `bundle`, after copying to the bus what the options say must be.
// Returns the storages that the bundle names, in its order. They must live until it has been posted.
// Call it without the connection's lock.
std::vector<SharedStorage> pack(Connection& connection, const Value& value, const PutOptions& options,
                                wire::Bundle& bundle);

}  // namespace tensorbus::detail
