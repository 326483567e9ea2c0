#pragma once

#include "daemon/core/snapshot.h"
#include "daemon/journal/records.pb.h"

// Between the core's records and the journal's messages.
namespace tensorbus::journal {

// Returns about how many bytes its strings have.
std::size_t write_record(Changes& changes, const core::records::Record& record);
// Gives the snapshot those of the changes that are the core's. Throws
// ProtocolError.
void read_records(const Changes& changes, core::Snapshot& snapshot);

std::uint64_t nanoseconds_of(core::Time time);
core::Time time_at(std::uint64_t nanoseconds);

}  // namespace tensorbus::journal
