#pragma once

#include <string>
#include <string_view>

// Both calls throw std::logic_error if a promise is broken.
namespace tensorbus::fuzz {

// Reads the bytes as a script of requests from three clients, most of them sound, with deaths, upgrades and
// crashes in between. A second broker gets the same but for the upgrades, and both must send the same events.
// A crash must keep the names, and in the end nothing may be left. Returns the journal of an upgrade just
// before that end.
std::string play(std::string_view script);

// False if the journal is refused. What it restores must be fit to be saved and taken apart.
bool can_restore(std::string_view journal, bool is_upgrade);

}  // namespace tensorbus::fuzz
