#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <unordered_map>

namespace tensorbus::detail {

// The copy-on-write views of one sealed segment. Thread-safe.
//
// An overlay maps the whole segment, and lends each storage in it to one user at a time. So the number of
// mappings follows the number of users of one storage, and not the number of storages.
class Overlays {
 public:
  // Both map the whole sealed file privately. This object takes `first` over, and `sealed` must outlast it.
  Overlays(std::span<std::byte> sealed, std::byte* first) : sealed_(sealed), starts_{first} {}
  Overlays(const Overlays&) = delete;
  Overlays& operator=(const Overlays&) = delete;
  ~Overlays();

  // The bytes of one storage as they are stored, for the caller alone to write. The result must go before
  // this object does. Throws out_of_memory.
  std::shared_ptr<std::byte> take(std::uint64_t offset, std::uint64_t bytes);

 private:
  // A bit for each overlay.
  using Users = std::uint16_t;
  static constexpr std::size_t most = 16;

  // `most` if the storage is in use in every overlay that can be had.
  std::size_t claim(std::uint64_t offset);
  void give_back(std::size_t overlay, std::uint64_t offset, std::uint64_t bytes);
  [[nodiscard]] std::shared_ptr<std::byte> take_alone(std::uint64_t offset, std::uint64_t bytes) const;

  std::span<std::byte> sealed_;
  std::array<std::byte*, most> starts_;
  std::array<bool, most> is_writable_{};
  std::unordered_map<std::uint64_t, Users> users_by_offset_;
};

}  // namespace tensorbus::detail
