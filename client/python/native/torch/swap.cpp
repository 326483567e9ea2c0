// UntypedStorage._swap_data_ptr_, for the releases of torch that lack it.
#include <array>
#include <cstddef>

#include <nanobind/stl/pair.h>
#include <tensorbus/error.h>

#include "client/python/native/support/gil.h"

namespace tensorbus::python {
namespace {

using Release = std::pair<int, int>;

// How c10::StorageImpl starts in these releases.
constexpr Release first_known{2, 8};
constexpr Release last_known{2, 11};
struct StorageImpl {
  std::array<std::byte, 16> counts;
  struct DataPtr {
    std::uintptr_t address;
    std::array<void*, 2> owner;
    std::int8_t device_type;
    std::int8_t device_index;
  } data;
  std::int64_t bytes;
  std::uint8_t has_symbolic_size;
  std::uint8_t is_resizable;
  std::uint8_t is_received_cuda;
  std::uint8_t checks_access;
  std::array<std::uint8_t, 3> checks;
  void* allocator;
};
static_assert(offsetof(StorageImpl, bytes) == 48 && offsetof(StorageImpl, allocator) == 64);

template <typename Result>
Result ask(nb::handle storage, const char* method) {
  return nb::cast<Result>(storage.attr(method)());
}

// Asking for the address also gives a copy-on-write storage bytes of its own.
StorageImpl& checked_fields_of(nb::handle storage) {
  constexpr std::int8_t cpu = 0;
  constexpr std::int8_t cuda = 1;
  const auto address = ask<std::uintptr_t>(storage, "data_ptr");
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto& found = *reinterpret_cast<StorageImpl*>(nb::cast<std::uintptr_t>(storage.attr("_cdata")));
  if (found.data.address != address || found.bytes != ask<std::int64_t>(storage, "nbytes") ||
      found.is_resizable != (ask<bool>(storage, "resizable") ? 1 : 0) || found.has_symbolic_size != 0 ||
      found.checks_access != 0 ||
      found.data.device_type != (nb::cast<bool>(storage.attr("is_cuda")) ? cuda : cpu)) {
    throw Error(ErrorCode::unavailable, "this build of torch lays a storage out in a way that is not known");
  }
  return found;
}

// It keeps the GIL, as torch's own does.
void swap_torch_bytes(nb::handle first, nb::handle second, Release release) {
  if (release < first_known || release > last_known)
    throw Error(ErrorCode::unavailable,
                "this release of torch lays a storage out in a way that is not known");
  StorageImpl& one = checked_fields_of(first);
  StorageImpl& other = checked_fields_of(second);
  std::swap(one.data, other.data);
  std::swap(one.bytes, other.bytes);
  std::swap(one.is_resizable, other.is_resizable);
  std::swap(one.allocator, other.allocator);
}

}  // namespace

void bind_torch_swap(nb::module_& module) { module.def("swap_torch_bytes", swap_torch_bytes); }

}  // namespace tensorbus::python
