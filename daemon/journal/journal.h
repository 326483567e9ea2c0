#pragma once

#include <array>
#include <functional>
#include <optional>

#include "daemon/journal/format.h"
#include "daemon/journal/tape.h"

namespace tensorbus::journal {

// What a broker leaves for the next one: records on one of two tapes, and a head that says how many count.
// All are mapped memfds in the store, so writing them takes no system call, and no disk.
class Journal {
 public:
  // It takes its files from the inheritance. Throws Error or ProtocolError.
  Journal(store::Store& store, store::Inheritance& inheritance);

  // False if this is the first broker, or the last one wrote version 1.
  [[nodiscard]] bool is_inherited() const { return is_stored_; }
  // What the last broker had committed, with the transfer and the request that it died in. Throws
  // ProtocolError.
  [[nodiscard]] Contents read() const;

  // They count from the next commit. If they cannot be written it throws std::runtime_error, which ends the
  // broker: it must not act on what its successor would not know.
  void append(const Changes& changes);
  void commit();
  // Replaces all records, at one stroke, with those that `write` appends. It must come before any other
  // append().
  void rewrite(const std::function<void()>& write);
  [[nodiscard]] std::uint64_t bytes() const { return length_; }

  // If the broker dies before the next commit, this request is a suspect.
  void note_in_hand(core::PeerId peer, std::uint64_t request);
  // For one call of sendmmsg or recvmmsg. The result of the last one must have been committed.
  mmsghdr& begin_transfer(core::PeerId peer, bool is_write, std::uint64_t start);

  // For an upgrade.
  void list_files(std::map<std::string, int>& files) const;

 private:
  [[nodiscard]] Head& head() const { return *reinterpret_cast<Head*>(head_file_->bytes().data()); }

  store::Store& store_;
  std::array<Tape, 2> tapes_;
  std::string head_name_;
  std::optional<MappedFile> head_file_;
  bool is_stored_ = false;
  std::size_t side_ = 0;
  std::uint64_t length_ = 0;
  std::string framed_;
};

// The name of the newest journal there, of any version. Empty if there is none.
std::string newest_journal(const store::Inheritance& inheritance);

}  // namespace tensorbus::journal
