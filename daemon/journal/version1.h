#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "daemon/journal/contents.h"

namespace tensorbus::journal {

// Gives the end of the last data in the inherited file of this name, or 0.
using DataEnd = std::function<std::uint64_t(const std::string& name)>;

// Reads what release 0.2 has left. Throws ProtocolError.
//
// That release wrote all its state only for an upgrade. After a crash, its journal has just the names and
// which segments each client had used. Such a client cannot go on, and keeps those segments until it hangs
// up.
Contents read_version1(std::string_view journal, bool is_upgrade, const DataEnd& data_end);

}  // namespace tensorbus::journal
