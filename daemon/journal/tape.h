#pragma once

#include <deque>
#include <map>
#include <string>

#include "daemon/journal/mapped_file.h"
#include "daemon/store/store.h"

namespace tensorbus::journal {

// A run of bytes in the store that grows as it is written. It is one file, or as many as `ulimit -f` makes
// it take. Its calls throw Error.
class Tape {
 public:
  // `side` tells the two tapes of a journal apart. It takes its files from the inheritance.
  Tape(store::Store& store, store::Inheritance& inheritance, std::uint64_t side);

  void write(std::uint64_t offset, std::string_view bytes);
  // Throws ProtocolError if it is shorter than that.
  [[nodiscard]] std::string read_first(std::uint64_t size) const;
  // Gives back the memory past this size.
  void shrink_to(std::uint64_t size);
  // For an upgrade.
  void list_files(std::map<std::string, int>& files) const;

 private:
  [[nodiscard]] std::string name_of(std::size_t part) const;
  void add_part();
  void grow_to(std::uint64_t size);

  store::Store& store_;
  std::uint64_t side_;
  std::deque<MappedFile> parts_;
  std::uint64_t size_ = 0;
};

}  // namespace tensorbus::journal
