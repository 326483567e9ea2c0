#include "client/python/native/value/exported_addresses.h"

#include <pthread.h>

#include <mutex>

namespace tensorbus::python {

// Nothing that takes another lock runs under this mutex.
struct ExportedAddress::Book {
  std::mutex mutex;
  Records records;
};

// Never destroyed, because a framework may free a tensor at any point of the exit.
ExportedAddress::Book& ExportedAddress::book() {
  static Book* const only = [] {
    const auto unlock = [] { book().mutex.unlock(); };
    pthread_atfork([] { book().mutex.lock(); }, unlock, unlock);
    return new Book;
  }();
  return *only;
}

ExportedAddress::ExportedAddress(const Tensor& view, const void* first, std::shared_ptr<PageSet> page_set)
    : storage_(view.storage()), page_set_(std::move(page_set)) {
  if (first == nullptr) return;
  const Address start =
      reinterpret_cast<Address>(first) - static_cast<Address>(view.offset()) * item_size(view.dtype());
  const std::lock_guard held(book().mutex);
  record_ = book().records.emplace(start, this);
}

ExportedAddress::~ExportedAddress() {
  if (!record_) return;
  const std::lock_guard held(book().mutex);
  book().records.erase(*record_);
}

// Only borrowed storages can overlap, and a framework's allocation starts where its storage does. So it is
// enough to look at those that start at the nearest address below.
std::optional<Place> ExportedAddress::find(Address address, std::uint64_t bytes) {
  const std::lock_guard held(book().mutex);
  const auto above = book().records.upper_bound(address);
  if (above == book().records.begin()) return std::nullopt;
  const Address start = std::prev(above)->first;
  const ExportedAddress* best = nullptr;
  for (auto next = std::make_reverse_iterator(above); next != book().records.rend() && next->first == start;
       ++next) {
    const Storage& storage = next->second->storage_;
    const bool is_better = best == nullptr || storage.size_bytes() < best->storage_.size_bytes();
    if (is_better && address - start + bytes <= storage.size_bytes()) best = next->second;
    if (!storage.borrowed()) break;
  }
  return best == nullptr ? std::nullopt : std::optional(Place{best->storage_, start, best->page_set_});
}

}  // namespace tensorbus::python
