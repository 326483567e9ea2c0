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

void check_tree(std::string_view nodes, std::span<const StorageSpec> storages);

}  // namespace tensorbus::proto
