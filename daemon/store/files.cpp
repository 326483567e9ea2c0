#include "daemon/store/files.h"

namespace tensorbus::store {

Files::Files(Store& store, Inheritance& inheritance) : store_(store), inheritance_(inheritance) {
  const std::vector<std::uint64_t> numbers = inheritance.numbers_of(FileKind::other);
  if (!numbers.empty()) last_number_ = numbers.back();
}

base::SharedFd Files::adopt(base::Fd file) {
  if (!file) return nullptr;
  return {new base::Fd(std::move(file)), [this](base::Fd* last) {
            unused_.push_back(std::move(*last));
            delete last;
          }};
}

void Files::keep(const base::Fd& file, const std::string& name) {
  store_.keep(name, file);
  names_.emplace(file.get(), name);
}

base::SharedFd Files::claim(const std::string& name) {
  if (const auto known = claimed_.find(name); known != claimed_.end()) return known->second.lock();
  base::SharedFd file = adopt(inheritance_.take(name));
  if (!file) return nullptr;
  keep(*file, name);
  claimed_.emplace(name, file);
  return file;
}

std::vector<base::Fd> Files::drop_unused() {
  for (const base::Fd& file : unused_) {
    const auto name = names_.extract(file.get());
    if (name.empty()) continue;
    store_.drop(name.mapped());
    claimed_.erase(name.mapped());
  }
  return std::exchange(unused_, {});
}

std::map<std::string, int> Files::all() const {
  std::map<std::string, int> numbers;
  for (const auto& [number, name] : names_) numbers.emplace(name, number);
  return numbers;
}

}  // namespace tensorbus::store
