#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/ids.h"

// A bundle's two tables, for code that knows no message type. Readers trust nothing, and throw ProtocolError.
namespace tensorbus::proto {

void append_storage(std::string& table, const StorageSpec& storage);
std::vector<StorageSpec> read_storages(std::string_view table);

// The nodes of the value None: one record of no bytes.
inline constexpr std::string_view tree_of_none{"\0", 1};

void check_tree(std::string_view nodes, std::span<const StorageSpec> storages);

}  // namespace tensorbus::proto
