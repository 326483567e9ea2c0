#pragma once

#include <sys/stat.h>

#include <string>

#include "base/errors.h"
#include "base/fd.h"

// For the memfds in which one broker writes to the next. Both throw Error.
namespace tensorbus::store {

inline void write_at(const base::Fd& file, std::uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0) throw base::system_failure("write the journal");
    bytes.remove_prefix(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

inline std::string read_whole(const base::Fd& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) throw base::system_failure("read the journal");
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pread(file.get(), bytes.data() + done, bytes.size() - done, static_cast<off_t>(done));
    if (count <= 0) throw base::system_failure("read the journal");
    done += static_cast<std::size_t>(count);
  }
  return bytes;
}

}  // namespace tensorbus::store
