#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "base/fd.h"

namespace tensorbus::files {

// A file that appears at its path whole, on commit(), or not at all.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  // The next write goes over the first bytes.
  void rewind();
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_path_;
  base::Fd file_;
  bool draft_exists_ = false;
};

}  // namespace tensorbus::files
