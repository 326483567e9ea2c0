#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include <tensorbus/tensor.h>

#include "client/python/native/value/page_set.h"

namespace tensorbus::python {

using Address = std::uintptr_t;

// Where an address lies on a bus.
struct Place {
  Storage storage;
  Address start;                      // Of the storage.
  std::shared_ptr<PageSet> page_set;  // If the address is in private pages.
};

// A storage whose address a framework has been given. Frameworks hand back nothing but addresses, and these
// records turn one into its storage again. Thread-safe, and needs no GIL.
class ExportedAddress {
 public:
  // `first` is where the framework sees the view's first element. A view with no elements lends nothing.
  ExportedAddress(const Tensor& view, const void* first, std::shared_ptr<PageSet> page_set = nullptr);
  ExportedAddress(const ExportedAddress&) = delete;
  ExportedAddress& operator=(const ExportedAddress&) = delete;
  ~ExportedAddress();

  // A storage that has all of these bytes, and if there are several, one that has no more.
  static std::optional<Place> find(Address address, std::uint64_t bytes = 1);

 private:
  using Records = std::multimap<Address, const ExportedAddress*>;
  struct Book;
  static Book& book();

  Storage storage_;
  std::shared_ptr<PageSet> page_set_;
  std::optional<Records::iterator> record_;
};

}  // namespace tensorbus::python
