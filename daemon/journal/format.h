#pragma once

#include <string>
#include <string_view>

#include "daemon/core/restorer.h"

// The bytes of a journal: a header with the format's version, and then records, a length before each.
namespace tensorbus::journal {

inline constexpr std::uint32_t journal_version = 2;

constexpr bool can_read_journal(std::uint32_t version) { return version >= 1 && version <= journal_version; }

std::string journal_header();
void append_framed(std::string& bytes, const Record& record);

// A last record that a crash has cut short is left out, since its call was never answered. Throws Error for a
// journal of a later version, and ProtocolError for a damaged one.
core::Snapshot read_snapshot(std::string_view bytes);

}  // namespace tensorbus::journal
