#pragma once

#include <string>
#include <string_view>

// Both calls throw std::logic_error if a promise is broken.
namespace tensorbus::fuzz {

// Reads the bytes as a script of requests from three clients, most of them sound, with deaths of clients and
// of the broker in between. A second broker gets the same and never dies, and both must send the same events.
// After each step the journal must come to a fresh snapshot, and in the end nothing may be left. Returns the
// journal's records from just before that end.
std::string play(std::string_view script);

// False if the records are refused. What they restore must be fit to be saved and taken apart.
bool can_restore(std::string_view records);
// The same for a whole journal of version 1.
bool can_restore_version1(std::string_view journal, bool is_upgrade);

}  // namespace tensorbus::fuzz
