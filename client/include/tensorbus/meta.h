#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include <tensorbus/value.h>

namespace tensorbus {

namespace detail {
class TwinTable;
}

/// Turns real tensors into meta twins that alias each other as the real ones do, also across calls.
///
/// It keeps no real storage alive. A twin needs no broker, and gets its id when it is first sent. From then
/// on it lasts as long as the real storage and this object do, so that later messages alias earlier ones.
/// Before that, its entry goes when either storage dies. Thread-safe.
class TENSORBUS_API MetaConverter {
 public:
  MetaConverter();
  MetaConverter(const MetaConverter&) = delete;
  MetaConverter& operator=(const MetaConverter&) = delete;
  ~MetaConverter();

  /// What is meta already comes back as it is. A twin has the layout and the flags. It stands for no device,
  /// or with `keep_device` for its original's.
  Storage convert(const Storage& storage);
  Tensor convert(const Tensor& tensor, bool keep_device = false);
  Value convert(const Value& value, bool keep_device = false);

  /// How many real storages have a twin.
  [[nodiscard]] std::size_t size() const;

 private:
  std::unique_ptr<detail::TwinTable> twins_;
};

/// While one lives, Bus::empty(), zeros() and copy_from() in its thread make meta tensors that stand for the
/// device that was asked for. Scopes may nest.
class TENSORBUS_API DryRun {
 public:
  DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();
};

/// The bytes that the value's storages need on each device, real or stood for. Each counts once, and whole.
TENSORBUS_API std::map<Device, std::uint64_t> footprint(const Value& value);

}  // namespace tensorbus
