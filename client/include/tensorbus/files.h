#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tensorbus/options.h>
#include <tensorbus/value.h>

namespace tensorbus {

class Bus;

namespace files {
struct Checkpoint;
}

/// All that a saved file keeps of a name.
struct NameContents {
  Value value;
  std::string metadata{};
  std::optional<std::string> tag{};
};

/// What has been saved or loaded.
struct FileReport {
  std::uint64_t version = 0;  ///< Of the name.
  std::uint64_t tensors = 0;
  std::uint64_t bytes = 0;
  std::vector<std::filesystem::path> files{};
  /// One for each of the file's notes that could not be followed. Every tensor was loaded all the same.
  std::vector<std::string> warnings{};
};

struct LoadOptions {
  Device device = Device::cpu();
  std::optional<std::string> tag{};  ///< In place of the file's.
  OnProgress on_progress{};
};

/// A safetensors file, a sharded index, or a model's folder. Its files are mapped, so they may be replaced or
/// deleted while this object lives, but must not be cut short.
class TENSORBUS_API WeightsFile {
 public:
  /// Checks all headers, and needs no broker. Throws invalid_argument with what is wrong, or with the choices
  /// if a folder has several checkpoints.
  explicit WeightsFile(const std::filesystem::path& source);

  /// One entry of the header's metadata. write_file() puts there those of a name's that is a JSON object of
  /// strings.
  [[nodiscard]] std::optional<std::string> metadata(const std::string& key) const;

  /// What was saved, in readonly storages of the bus. Unlike Bus::load(), it throws invalid_argument unless
  /// it can follow all of the file's notes, so a damaged file never passes for the name.
  [[nodiscard]] NameContents read_exactly(Bus& bus) const;

 private:
  friend class Bus;

  std::vector<std::filesystem::path> files_;
  std::shared_ptr<const files::Checkpoint> checkpoint_;
};

/// Replaces the file at one stroke, so a kill or a full disk leaves the old one. `bare_key` is the key of a
/// value that is itself a tensor. Throws invalid_argument for what safetensors cannot hold.
TENSORBUS_API FileReport write_file(const std::filesystem::path& file, const NameContents& contents,
                                    std::string_view bare_key, const OnProgress& on_progress = {});

}  // namespace tensorbus
