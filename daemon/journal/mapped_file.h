#pragma once

#include <cstdint>
#include <span>

#include "base/fd.h"

namespace tensorbus::journal {

// A memfd that is mapped as a whole, so that what is stored in it outlasts this process. Its calls throw
// Error.
class MappedFile {
 public:
  // An empty one.
  MappedFile();
  explicit MappedFile(base::Fd file);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  // It takes the memory now, so that no store to it can fail. The bytes may move.
  void resize(std::uint64_t size);
  [[nodiscard]] std::span<char> bytes() const { return bytes_; }
  [[nodiscard]] const base::Fd& file() const { return file_; }

 private:
  void map(std::uint64_t size);

  base::Fd file_;
  std::span<char> bytes_;
};

}  // namespace tensorbus::journal
