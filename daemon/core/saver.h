#pragma once

#include <functional>
#include <map>
#include <span>

#include "daemon/core/recorder.h"
#include "daemon/core/records.pb.h"

namespace tensorbus::core {

// What each class's save() writes its records to.
//
// A class keeps its data in a State, and save() unpacks that with a structured binding. So a new field does
// not compile until save() names it, and there says what becomes of it. No class saves the calls that wait in
// it: their sessions keep them, and the next broker handles them again.
class Saver {
 public:
  using Sink = std::function<void(const journal::Record&)>;

  Saver(Sink sink, bool is_upgrade) : sink_(std::move(sink)), is_upgrade_(is_upgrade) {}

  // Otherwise only what outlasts a crash is wanted.
  [[nodiscard]] bool is_upgrade() const { return is_upgrade_; }
  void write(const journal::Record& record) const { sink_(record); }
  // Writes the bundle, unless that is done. Returns the number by which other records name it.
  std::uint64_t number_of(const SharedBundle& bundle);

  // Each class adds its own, and finish() writes them.
  journal::Start& counters() { return *counters_.mutable_start(); }
  void finish() const { write(counters_); }

 private:
  Sink sink_;
  bool is_upgrade_;
  journal::Record counters_;
  std::map<const Bundle*, std::uint64_t> numbers_;
};

// A table of storages has a limit, so a longer list takes several records.
inline constexpr std::size_t most_saved_table_bytes = 1 << 20;

std::uint64_t nanoseconds_of(Time time);

// The records that are also written one by one, as the core changes.
journal::Record record_of(const Segment& segment);
journal::Record record_of(const std::string& name, std::uint64_t version, const Stored& stored);
journal::Record record_of(std::span<const Binding> bindings);
journal::Record record_of(const ChannelEnd& end);
journal::Record use_record(SegmentId segment, PeerId peer);
journal::Record peer_record(PeerId peer, const std::string& description);

}  // namespace tensorbus::core
