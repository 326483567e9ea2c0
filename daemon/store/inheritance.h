#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/fd.h"

// The descriptors that a broker starts with, by name. A keeper or a broker of an older release may be the one
// that passes them, so neither the names nor the manifest's form ever change.
namespace tensorbus::store {

inline constexpr const char* listener_name = "listener";
inline constexpr const char* keeper_name = "keeper";
inline constexpr const char* socket_file_name = "path";

// The first letter of a numbered name. No name above starts with one.
enum class FileKind : char {
  journal = 'j',
  tape = 't',
  other = 'f',
  // A journal of version 1 names these. The store does not have the last two.
  segment = 's',
  client = 'c',
  staged_segment = 'g',
  in_transit = 'x'
};

// Short, because systemd passes all names in one environment variable.
std::string file_name(FileKind kind, std::uint64_t number);

struct Inheritance {
  // Those of $LISTEN_FDS, if that is meant for this process.
  static Inheritance from_systemd();
  // Those of a Program::run().
  static Inheritance from_manifest(int manifest);

  // Empty if there is no such file.
  base::Fd take(const std::string& name);
  // The numbers of the names of this kind, in order.
  [[nodiscard]] std::vector<std::uint64_t> numbers_of(FileKind kind) const;

  std::map<std::string, base::Fd> files;
  bool is_upgrade = false;  // This process was the last broker.
};

// tensorbusd as it is on disk, with this process's arguments.
class Program {
 public:
  // Make it before the working directory changes.
  Program(int argc, char** argv);

  // Replaces this process. It returns only by throwing.
  [[noreturn]] void run(const std::map<std::string, int>& files, bool is_upgrade) const;
  // Throws unless the program starts, takes the arguments, and reads this version of the journal.
  void check_reads(std::uint32_t version) const;

 private:
  [[noreturn]] void run_with(const std::string& last_argument) const;

  std::filesystem::path path_;
  std::vector<std::string> arguments_;
};

}  // namespace tensorbus::store
