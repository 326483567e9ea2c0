#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/fd.h"

namespace tensorbus::testing {

// Far longer than anything takes. It only turns a hang into a failure.
inline constexpr std::chrono::seconds patience{120};

// The user and group that have no rights.
inline constexpr uid_t nobody = 65534;

// Throws if the descriptor does not become readable.
void await_readable(int descriptor, std::string_view what);

// A process that this one started. It is killed with this object, or with this process.
class Process {
 public:
  explicit Process(pid_t pid) : pid_(pid) {}
  // The command runs under setpriv, and may begin with options for it.
  // `descriptors` maps a number in the new process to one of ours.
  explicit Process(const std::vector<std::string>& command, const std::map<int, int>& descriptors = {});
  Process(Process&& other) noexcept : pid_(std::exchange(other.pid_, 0)), status_(other.status_) {}
  Process& operator=(Process&&) = delete;
  ~Process();

  [[nodiscard]] pid_t pid() const { return pid_; }
  // The exit code, or 128 plus the signal.
  int wait();
  // Each returns once the signal has taken effect.
  int end(int signal);
  void kill();
  void stop() const;
  void resume() const;

 private:
  pid_t pid_;
  int status_ = -1;
};

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

// One of the product's programs. It is found from this program's place, so that a test can be moved with
// them.
std::string program(const std::string& name);

Outcome run(const std::vector<std::string>& command);

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view content);

// A new folder that every user can enter. It goes with this object.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace tensorbus::testing
