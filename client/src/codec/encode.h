#pragma once

#include <span>
#include <string>

#include "client/src/codec/survey.h"

namespace tensorbus::detail {

// Writes a value as the two byte strings of a bundle. `storages` are those on the bus that stand for the uses
// in its survey. Throws invalid_argument.
void encode(const Value& value, const Survey& surveyed, std::span<const SharedStorage> storages,
            std::string& table, std::string& nodes);

// Throws invalid_argument if a bundle may not have so many bytes.
void check_encoded_size(std::size_t bytes);

}  // namespace tensorbus::detail
