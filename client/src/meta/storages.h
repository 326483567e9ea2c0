#pragma once

#include <optional>

#include "client/src/state.h"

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
// A private meta storage has the id of its first proxy.
std::optional<proto::StorageId> id_of(const StorageState& storage);

// For a storage that dies. It is defined in converter.cpp.
void leave_memos(StorageState& storage);

}  // namespace tensorbus::detail
