#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include <tensorbus/dtype.h>
#include <tensorbus/private_pages.h>
#include <tensorbus/storage.h>

struct DLManagedTensor;

namespace tensorbus {

namespace detail {

struct TensorState;

/// The dtype of a built-in type. Nothing for any other type.
template <typename T>
constexpr std::optional<DType> dtype_of() {
  if (std::is_same_v<T, bool>) return DType::boolean;
  if (std::is_same_v<T, float>) return DType::float32;
  if (std::is_same_v<T, double>) return DType::float64;
  if (std::is_same_v<T, long double>) return DType::longdouble;
  if (std::is_same_v<T, std::complex<float>>) return DType::complex64;
  if (std::is_same_v<T, std::complex<double>>) return DType::complex128;
  if (std::is_same_v<T, std::complex<long double>>) return DType::clongdouble;
  if (!std::is_integral_v<T>) return std::nullopt;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? DType::int8 : DType::uint8;
  if (sizeof(T) == 2) return std::is_signed_v<T> ? DType::int16 : DType::uint16;
  if (sizeof(T) == 4) return std::is_signed_v<T> ? DType::int32 : DType::uint32;
  return std::is_signed_v<T> ? DType::int64 : DType::uint64;
}

}  // namespace detail

using Dims = std::vector<std::int64_t>;

/// The library that a tensor came from. A Python receiver gets the same kind of tensor.
enum class Framework : std::uint8_t { none, numpy, torch };

/// What a framework knows about a view besides its layout. tensorbus carries these and never acts on them.
struct TensorFlags {
  bool conjugate = false;
  bool negative = false;
  bool requires_grad = false;
  bool parameter = false;
  Framework framework = Framework::none;
  /// Views of one readonly storage that differ in this number had PrivatePages of their own at their sender,
  /// as a model and its frozen reference do. A Python receiver keeps their writes apart too.
  std::uint32_t private_pages = 0;

  bool operator==(const TensorFlags&) const = default;
};

/// A view of a storage. It is cheap to copy, and no copy ever sees its layout change, so threads may share
/// one.
///
/// Strides and the offset count elements. A negative dim or index counts from the end. Methods that return
/// a view keep the storage, the flags and the device, never ask the broker, and throw invalid_argument for a
/// view that cannot be made.
class TENSORBUS_API Tensor {
 public:
  /// Throws invalid_argument unless every element lies inside the storage.
  Tensor(Storage storage, DType dtype, Dims shape, Dims strides, std::int64_t offset = 0,
         TensorFlags flags = {});

  [[nodiscard]] const Storage& storage() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] const Dims& shape() const;
  [[nodiscard]] const Dims& strides() const;
  [[nodiscard]] std::int64_t offset() const;
  [[nodiscard]] TensorFlags flags() const;
  /// The device that a meta view stands for, if any. This process need not have it.
  [[nodiscard]] std::optional<Device> stands_for() const;
  /// That device, or else the storage's. Code that touches bytes asks storage().kind() instead.
  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t numel() const;
  /// numel() times the size of an element.
  [[nodiscard]] std::uint64_t size_bytes() const;
  [[nodiscard]] bool is_contiguous() const;
  /// The same for copies of one Tensor, and for no other that lives. A tensor that is in a value several
  /// times, as a tied weight is, arrives with one identity.
  [[nodiscard]] const void* identity() const { return state_.get(); }

  /// The address of the element whose indexes are all 0, or null if there are no elements. It is valid while
  /// any view of the storage lives in this process. For a cuda tensor it is a device pointer.
  ///
  /// T is the dtype's own type, or void. Where C++ has no such type, as for bfloat16, any type of that size
  /// will do. Throws invalid_argument for another T and for a meta tensor, and permission_denied if the
  /// storage is readonly and T is not const. Throws owner_gone once the broker has said so of a borrowed one.
  template <typename T = void>
  [[nodiscard]] T* data() const {
    if constexpr (!std::is_void_v<T>) check_element(detail::dtype_of<std::remove_cv_t<T>>(), sizeof(T));
    return static_cast<T*>(address(!std::is_const_v<T>));
  }

  /// Writes the elements to host memory in row-major order: size_bytes() bytes. For a cuda tensor it first
  /// waits for the default stream. Throws invalid_argument for a meta tensor.
  void copy_to(void* destination) const;

  /// As Python's [start:stop:step] on one dim. A negative step gives a negative stride.
  [[nodiscard]] Tensor slice(std::int64_t dim, std::optional<std::int64_t> start,
                             std::optional<std::int64_t> stop, std::int64_t step = 1) const;
  [[nodiscard]] Tensor select(std::int64_t dim, std::int64_t index) const;
  [[nodiscard]] Tensor transpose(std::int64_t first_dim, std::int64_t second_dim) const;
  [[nodiscard]] Tensor permute(const Dims& order) const;
  /// The same elements in another shape. One size may be -1. Throws where strides cannot express that.
  [[nodiscard]] Tensor view(Dims shape) const;
  /// Repeats dims of size 1, and new leading ones, with a stride of 0. A size of -1 is left as it is.
  [[nodiscard]] Tensor expand(Dims shape) const;
  /// Removes every dim of size 1, or this dim if its size is 1.
  [[nodiscard]] Tensor squeeze(std::optional<std::int64_t> dim = std::nullopt) const;
  [[nodiscard]] Tensor unsqueeze(std::int64_t dim) const;
  /// Any view of the storage. The offset counts from the storage's start, and defaults to this view's.
  [[nodiscard]] Tensor as_strided(Dims shape, Dims strides,
                                  std::optional<std::int64_t> offset = std::nullopt) const;
  [[nodiscard]] Tensor with_flags(TensorFlags flags) const;
  /// For a meta tensor.
  [[nodiscard]] Tensor standing_for(std::optional<Device> device) const;

  /// Makes this object, and none of its copies, a view of `storage` with the same dtype and flags. A meta
  /// storage grows if the view needs more, and never shrinks. Other processes learn of that from the next
  /// value that mentions it. For any other storage, a view that is too large throws invalid_argument.
  Tensor& set_storage(const Storage& storage, std::int64_t offset, Dims shape, Dims strides);

  /// This tensor if nothing would change. Otherwise it must be meta, and the result has a new meta storage.
  /// It keeps strides that leave no gap or overlap, and is else row-major. Can throw broker_lost.
  [[nodiscard]] Tensor to(Device device) const;
  [[nodiscard]] Tensor to(DType dtype) const;

  /// This tensor if it is row-major already. Otherwise a copy in a new storage of the same kind, on the same
  /// bus or private like this one. That can throw out_of_memory or broker_lost. A cuda tensor must be on a
  /// bus, and is rearranged by way of the host.
  [[nodiscard]] Tensor contiguous() const;

  /// For at::fromDLPack and the like. The result keeps the storage alive until its deleter is called.
  /// Consumers ignore that a storage is readonly, so a cpu one on the bus is exported copy-on-write, in
  /// `pages`. By default all of this process's exports of that storage have the same ones, which go with the
  /// last of them. Throws invalid_argument for a meta tensor, the conjugate and negative flags, a dtype that
  /// DLPack lacks, and another storage's pages.
  [[nodiscard]] DLManagedTensor* to_dlpack(std::shared_ptr<const PrivatePages> pages = nullptr) const;

 private:
  friend struct detail::Access;
  explicit Tensor(std::shared_ptr<const detail::TensorState> state) : state_(std::move(state)) {}

  void check_element(std::optional<DType> type, std::size_t bytes) const;
  [[nodiscard]] void* address(bool for_writing) const;

  std::shared_ptr<const detail::TensorState> state_;
};

/// A private, row-major tensor over the caller's memory, which must stay valid while any view of it lives.
/// `owner` is kept until then. Sending it copies it once. Over const memory, the storage is readonly.
TENSORBUS_API Tensor wrap(void* data, Dims shape, DType dtype, std::shared_ptr<const void> owner = nullptr);
TENSORBUS_API Tensor wrap(const void* data, Dims shape, DType dtype,
                          std::shared_ptr<const void> owner = nullptr);
/// The same over memory of this device, from any allocator. Throws unavailable if there is no such GPU.
TENSORBUS_API Tensor wrap(void* data, Dims shape, DType dtype, Device device,
                          std::shared_ptr<const void> owner = nullptr);

}  // namespace tensorbus
