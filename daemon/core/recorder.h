#pragma once

#include <functional>
#include <string>
#include <unordered_set>

#include "daemon/core/records.h"

namespace tensorbus::core {

// Takes the records of what has changed, for the journal.
//
// Each class keeps its data in a State, and records each change as it makes it. Its save() writes the same
// records for all that it has, and unpacks the State with a structured binding. So a new field does not
// compile until save() says what becomes of it. No class records the calls that wait in it: their sessions
// do, and the next broker handles them again.
class Recorder {
 public:
  // Gives the name under which the next broker finds a descriptor.
  using FileNames = std::function<std::string(const base::Fd&)>;
  // One for a snapshot has yet to be told of any bundle.
  enum class Purpose : std::uint8_t { changes, snapshot };

  explicit Recorder(FileNames names = nullptr, Purpose purpose = Purpose::changes)
      : names_(std::move(names)), purpose_(purpose) {}
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder() = default;

  virtual void add(const records::Record& record) = 0;

  // Records the bundle, unless that is done. Returns the number by which other records name it.
  std::uint64_t number_of(const SharedBundle& bundle);
  std::uint64_t new_number() { return ++last_number_; }
  void skip_numbers_to(std::uint64_t last) { last_number_ = last; }
  // Empty for null.
  [[nodiscard]] std::string name_of(const base::SharedFd& file) const;
  [[nodiscard]] const FileNames& file_names() const { return names_; }

 private:
  FileNames names_;
  Purpose purpose_;
  std::uint64_t last_number_ = 0;
  std::unordered_set<std::uint64_t> in_snapshot_;
  records::Record bundle_{records::Bundle()};  // Its memory is reused.
};

}  // namespace tensorbus::core
