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

Span covered_by(Address first, std::size_t item, const Dims& shape, const Dims& strides) {
  if (std::ranges::find(shape, 0) != shape.end()) return {first, first};
  Span covered{first, first + item};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    // Unsigned sums wrap, so a negative stride moves the start down.
    (strides.at(dim) < 0 ? covered.begin : covered.end) +=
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
  for (const DType dtype : all_dtypes()) {
    try {
      DLManagedTensor* probe = wrap(static_cast<void*>(nullptr), {0}, dtype).to_dlpack();
      const DLDataType type = probe->dl_tensor.dtype;
      probe->deleter(probe);
      if (wanted == nb::dlpack::dtype{type.code, type.bits, type.lanes}) return dtype;
    } catch (const Error&) {
      continue;
    }
  }
  throw nb::type_error("its DLPack dtype is not one that the bus has");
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
