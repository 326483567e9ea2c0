#pragma once

#include <functional>
#include <string>
#include <unordered_set>

#include "daemon/core/outbox.h"
#include "daemon/core/records.pb.h"

namespace tensorbus::core {

// Gathers the records of what has changed, for the journal.
//
// Each class keeps its data in a State, and records each change as it makes it. Its save() writes the same
// records for all that it has, and unpacks the State with a structured binding. So a new field does not
// compile until save() says what becomes of it. No class records the calls that wait in it: their sessions
// do, and the next broker handles them again.
class Recorder {
 public:
  using Sink = std::function<void(const journal::Changes&)>;
  // Gives the name under which the next broker finds a descriptor.
  using FileNames = std::function<std::string(const base::Fd&)>;

  // It keeps nothing until it has a sink.
  explicit Recorder(FileNames names = nullptr) : names_(std::move(names)) {}
  // One to save() into, which has yet to be told of any bundle.
  [[nodiscard]] Recorder for_snapshot(Sink sink) const;
  // What has been gathered so far is dropped.
  void set_sink(Sink sink);

  // For one more record, with about so many bytes in its strings and lists. The records before it may go to
  // the sink first, so finish one before the next call here.
  journal::Changes& add(std::size_t bytes = 0);
  [[nodiscard]] bool has_records() const { return gathered_bytes_ > 0; }
  void flush();

  // Records the bundle, unless that is done. Returns the number by which other records name it.
  std::uint64_t number_of(const SharedBundle& bundle);
  std::uint64_t new_number() { return ++last_number_; }
  void skip_numbers_to(std::uint64_t last) { last_number_ = last; }
  // Empty for null.
  [[nodiscard]] std::string name_of(const base::SharedFd& file) const;

 private:
  FileNames names_;
  Sink sink_;
  journal::Changes changes_;
  std::size_t gathered_bytes_ = 0;
  std::uint64_t last_number_ = 0;
  bool is_snapshot_ = false;
  std::unordered_set<std::uint64_t> in_snapshot_;
};

std::uint64_t nanoseconds_of(Time time);

}  // namespace tensorbus::core
