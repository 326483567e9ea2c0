#pragma once

#include "client/src/value/state.h"

// A meta storage is never copied. One that is private, or another broker's, travels as a proxy: a meta
// storage of the broker at hand, which it keeps for as long as it lives.
//
// None of these may be called with a connection's lock held.
namespace tensorbus::detail {

// A private one if there is no connection.
SharedStorage new_meta(Connection* connection, std::uint64_t bytes);

// The storage itself or its proxy, at its present size.
SharedStorage meta_at(Connection& connection, StorageState& meta);
// The private storage that this is a proxy of, if that lives. Otherwise the same.
SharedStorage original_of(const SharedStorage& arrived);
// The storage whose id and broker this one has: itself, or for a private meta storage its first proxy. Null
// if there is none.
const StorageState* as_first_sent(const StorageState& storage);

// These two are defined in converter.cpp.
// For a meta storage that is being sent. If it is a twin, its real storage keeps it from now on.
void keep_if_twin(StorageState& meta);
// For a storage that dies.
void leave_memos(StorageState& storage);

}  // namespace tensorbus::detail
