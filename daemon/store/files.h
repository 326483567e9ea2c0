#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "daemon/store/store.h"

namespace tensorbus::store {

// The descriptors that the journal names. Each stays in the store while anything has it, and then until the
// journal says so too. It must outlive them, and they must stay on one thread.
//
// A descriptor is closed only after it has been dropped from the store. So the store never has more than the
// broker does, and cannot reach the limit on open files first.
class Files {
 public:
  Files(Store& store, Inheritance& inheritance);

  // Null for an empty one. It is not in the store yet.
  base::SharedFd adopt(base::Fd file);
  // Throws Error.
  void keep(const base::Fd& file) { keep(file, file_name(FileKind::other, ++last_number_)); }
  void keep(const base::Fd& file, const std::string& name);
  // The inherited file of this name, or null.
  base::SharedFd claim(const std::string& name);
  [[nodiscard]] const std::string& name_of(const base::Fd& file) const { return names_.at(file.get()); }

  [[nodiscard]] bool has_unused() const { return !unused_.empty(); }
  // Call it right after a commit. Returns them, to be closed.
  std::vector<base::Fd> drop_unused();
  // For an upgrade.
  [[nodiscard]] std::map<std::string, int> all() const;

 private:
  Store& store_;
  Inheritance& inheritance_;
  std::uint64_t last_number_ = 0;
  std::unordered_map<int, std::string> names_;
  std::unordered_map<std::string, std::weak_ptr<const base::Fd>> claimed_;
  std::vector<base::Fd> unused_;
};

}  // namespace tensorbus::store
