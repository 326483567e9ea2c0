#include "client/python/native/loans.h"

#include <pthread.h>

#include <mutex>

namespace tensorbus::python {

// Nothing that takes another lock runs under this mutex.
struct Loan::Book {
  std::mutex mutex;
  Records records;
};

// Never destroyed, because a framework may free a tensor at any point of the exit.
Loan::Book& Loan::book() {
  static Book* const only = [] {
    const auto unlock = [] { book().mutex.unlock(); };
    pthread_atfork([] { book().mutex.lock(); }, unlock, unlock);
    return new Book;
  }();
  return *only;
}

Loan::Loan(const Tensor& view, const void* first) : storage_(view.storage()) {
  if (first == nullptr) return;
  const Address start =
      reinterpret_cast<Address>(first) - static_cast<Address>(view.offset()) * item_size(view.dtype());
  const std::lock_guard held(book().mutex);
  record_ = book().records.emplace(start, &storage_);
}

Loan::~Loan() {
  if (!record_) return;
  const std::lock_guard held(book().mutex);
  book().records.erase(*record_);
}

// Live storages never overlap, so only the nearest one below can have the address.
std::optional<Place> Loan::find(Address address) {
  const std::lock_guard held(book().mutex);
  const auto above = book().records.upper_bound(address);
  if (above == book().records.begin()) return std::nullopt;
  const auto& [start, storage] = *std::prev(above);
  if (address - start >= storage->size_bytes()) return std::nullopt;
  return Place{*storage, start};
}

}  // namespace tensorbus::python
