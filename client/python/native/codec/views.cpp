#include "client/python/native/codec/views.h"

#include <dlpack/dlpack.h>

#include <algorithm>

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <tensorbus/error.h>

#include "client/python/native/value/dtypes.h"

namespace tensorbus::python {
namespace {

Span covered_by(Address first, std::size_t item, std::span<const std::int64_t> shape,
                std::span<const std::int64_t> strides) {
  if (std::ranges::find(shape, 0) != shape.end()) return {first, first};
  if (strides.size() != shape.size())
    throw Error(ErrorCode::invalid_argument, "it needs a stride for each size");
  Span covered{first, first + item};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    // Unsigned sums wrap, so a negative stride moves the start down.
    (strides[dim] < 0 ? covered.begin : covered.end) +=
        static_cast<Address>(shape[dim] - 1) * static_cast<Address>(strides[dim]) * item;
  }
  return covered;
}

bool is_empty(const PrivateView& view) { return view.covered.begin == view.covered.end; }

Error misaligned(const PrivateView& view) {
  return {ErrorCode::invalid_argument, "a " + std::string(to_string(view.dtype)) +
                                           " view starts partway through an element of the memory that it "
                                           "shares. Send a copy of it."};
}

Tensor view_in(Storage storage, Address start, const PrivateView& view) {
  const std::size_t item = item_size(view.dtype);
  const Address bytes = std::max(view.first, start) - start;
  if (bytes % item != 0 && !is_empty(view)) throw misaligned(view);
  return {std::move(storage), view.dtype, view.shape, view.strides, static_cast<std::int64_t>(bytes / item),
          view.flags};
}

// The storage is the span that the views cover, started so that the widest elements lie whole in it.
void wrap_group(std::span<PrivateView*> group) {
  const PrivateView* widest = nullptr;
  Span span{group.front()->first, group.front()->first};
  for (const PrivateView* view : group) {
    if (is_empty(*view)) continue;
    if (widest == nullptr) span = view->covered;
    span = {std::min(span.begin, view->covered.begin), std::max(span.end, view->covered.end)};
    if (widest == nullptr || item_size(view->dtype) > item_size(widest->dtype)) widest = view;
  }
  if (widest != nullptr) {
    const std::size_t item = item_size(widest->dtype);
    span.begin -= (item - (widest->first - span.begin) % item) % item;
    if (span.begin < group.front()->base.begin) throw misaligned(*widest);
  }
  auto* data = reinterpret_cast<void*>(span.begin);  // NOLINT(performance-no-int-to-ptr)
  const Storage storage =
      wrap(data, {static_cast<std::int64_t>(span.end - span.begin)}, DType::uint8, group.front()->device)
          .storage();
  for (PrivateView* view : group) view->tensor = view_in(storage, span.begin, *view);
}

// A Tensor if the memory is on a bus.
nb::object leaf_for(PrivateView view) {
  view.covered = covered_by(view.first, item_size(view.dtype), view.shape, view.strides);
  if (!is_empty(view) && (view.covered.begin < view.base.begin || view.covered.end > view.base.end)) {
    throw Error(ErrorCode::invalid_argument, "it reaches outside its storage of " +
                                                 std::to_string(view.base.end - view.base.begin) + " bytes");
  }
  const std::optional<Place> place =
      view.base.begin < view.base.end
          ? ExportedAddress::find(view.base.begin, view.base.end - view.base.begin)
          : std::nullopt;
  if (!place) return nb::cast(std::move(view));
  PyTensor leaf{.tensor = view_in(place->storage, place->start, view), .page_set = place->page_set};
  if (place->page_set) leaf.as_seen = std::make_shared<PrivateView>(std::move(view));
  return nb::cast(std::move(leaf));
}

// Asks to_dlpack(), so that the table of types is in one place.
DType dtype_from_dlpack(nb::dlpack::dtype wanted) {
  static const auto* const known = [] {
    auto* table = new std::vector<std::pair<nb::dlpack::dtype, DType>>;
    for (const DType dtype : all_dtypes()) {
      try {
        DLManagedTensor* probe = wrap(static_cast<void*>(nullptr), {0}, dtype).to_dlpack();
        const DLDataType type = probe->dl_tensor.dtype;
        probe->deleter(probe);
        table->push_back({{type.code, type.bits, type.lanes}, dtype});
      } catch (const Error&) {
        continue;
      }
    }
    return table;
  }();
  const auto found = std::ranges::find_if(*known, [&](const auto& entry) { return entry.first == wanted; });
  if (found == known->end()) throw nb::type_error("its DLPack dtype is not one that the bus has");
  return found->second;
}

struct ArrayPlace {
  Address first;
  Span covered;
};

// NumPy gives an array's address far sooner as a buffer than through its attributes. It may tidy the strides
// of that, but never changes which bytes they reach.
ArrayPlace place_of(nb::handle array) {
  Py_buffer buffer{};
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const auto first = reinterpret_cast<Address>(buffer.buf);
  const std::span shape(buffer.shape, static_cast<std::size_t>(buffer.ndim));
  Span covered = covered_by(first, 1, shape, {buffer.strides, shape.size()});
  covered.end += static_cast<Address>(buffer.itemsize) - 1;
  if (buffer.len == 0) covered = {};
  PyBuffer_Release(&buffer);
  return {first, covered};
}

nb::object leaf_of_array(nb::object array, nb::handle root, std::string_view dtype_name, Dims shape,
                         Dims strides) {
  const DType dtype = dtype_named(dtype_name);
  const auto item = static_cast<std::int64_t>(item_size(dtype));
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::int64_t rest = (strides.at(dim) % item + item) % item;
    if (rest != 0 && shape[dim] > 1) return nb::none();
    strides[dim] = (strides[dim] - rest) / item;
  }
  const ArrayPlace place = place_of(array);
  const Span base = root.is(array) ? place.covered : place_of(root).covered;
  return leaf_for({std::move(array),
                   base,
                   {},
                   place.first,
                   dtype,
                   std::move(shape),
                   std::move(strides),
                   {.framework = Framework::numpy}});
}

nb::object import_dlpack(nb::handle capsule) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(capsule, array, false)) throw nb::type_error("its __dlpack__ gives no DLPack capsule");
  const bool is_on_gpu = array.device_type() == kDLCUDA;
  if (array.device_type() != kDLCPU && !is_on_gpu)
    throw Error(ErrorCode::unavailable, "it is not in cpu or cuda memory");
  const auto first = reinterpret_cast<Address>(array.data());
  const DType dtype = dtype_from_dlpack(array.dtype());
  Dims shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  Dims strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  const auto base = covered_by(first, item_size(dtype), shape, strides);
  using Kept = nb::ndarray<nb::ro>;
  return leaf_for(
      {.owner = nb::capsule(new Kept(array), [](void* kept) noexcept { delete static_cast<Kept*>(kept); }),
       .base = base,
       .covered = {},
       .first = first,
       .dtype = dtype,
       .shape = std::move(shape),
       .strides = std::move(strides),
       .flags = {},
       .device = is_on_gpu ? Device::cuda(array.device_id()) : Device::cpu()});
}

}  // namespace

void wrap_together(std::span<PrivateView*> views) {
  std::ranges::sort(views, {}, [](const PrivateView* view) { return view->base.begin; });
  while (!views.empty()) {
    std::size_t count = 1;
    for (Address end = views[0]->base.end; count < views.size() && views[count]->base.begin < end; ++count) {
      end = std::max(end, views[count]->base.end);
    }
    wrap_group(views.first(count));
    views = views.subspan(count);
  }
}

void bind_views(nb::module_& module) {
  const nb::class_<PrivateView> opaque(module, "PrivateView");
  module.def("leaf_from_capsule", import_dlpack);
  module.def("leaf_of_array", leaf_of_array);
  module.def("leaf_at",
             [](nb::object owner, Address base, std::size_t base_bytes, Address first, std::string_view dtype,
                Dims shape, Dims strides, TensorFlags flags, Device device) {
               return leaf_for({std::move(owner),
                                {base, base + base_bytes},
                                {},
                                first,
                                dtype_named(dtype),
                                std::move(shape),
                                std::move(strides),
                                flags,
                                device});
             });
}

}  // namespace tensorbus::python
