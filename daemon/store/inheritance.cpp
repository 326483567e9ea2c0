#include "daemon/store/inheritance.h"

#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <span>
#include <sstream>

#include "base/errors.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "daemon/store/whole_file.h"

namespace tensorbus::store {
namespace {

constexpr int name_base = 36;
constexpr std::string_view inherit_option = "--inherit=";

base::Fd adopt(int number) {
  if (fcntl(number, F_SETFD, FD_CLOEXEC) != 0) throw base::system_failure("inherit a descriptor");
  return base::Fd(number);
}

}  // namespace

std::string file_name(FileKind kind, std::uint64_t number) {
  std::array<char, 16> name{static_cast<char>(kind)};
  return {name.begin(), std::to_chars(name.begin() + 1, name.end(), number, name_base).ptr};
}

Inheritance Inheritance::from_systemd() {
  constexpr int first_number = 3;
  Inheritance inheritance;
  if (base::environment("LISTEN_PID") != std::to_string(getpid())) return inheritance;
  const int count = std::stoi(base::environment("LISTEN_FDS"));
  std::istringstream names(base::environment("LISTEN_FDNAMES"));
  for (int index = 0; index < count; ++index) {
    std::string name;
    getline(names, name, ':');
    base::Fd file = adopt(first_number + index);
    if (base::is_unix_stream(file) && base::has_option(file, SO_ACCEPTCONN, 1)) name = listener_name;
    inheritance.files.emplace(name, std::move(file));
  }
  if (count > 0 && !inheritance.files.contains(listener_name)) {
    throw base::invalid("none of the sockets that were passed in is a listening Unix stream socket");
  }
  // They would describe the next program in this process, whose descriptors are others.
  for (const char* variable : {"LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"})
    unsetenv(variable);  // NOLINT(concurrency-mt-unsafe): no other thread has started.
  return inheritance;
}

// A manifest is the word "start" or "upgrade", and then each file's name and number, all between spaces.
Inheritance Inheritance::from_manifest(int manifest) {
  std::istringstream words(read_whole(adopt(manifest)));
  std::string word;
  words >> word;
  Inheritance inheritance{.files = {}, .is_upgrade = word == "upgrade"};
  for (int number = 0; words >> word >> number;) inheritance.files.emplace(word, adopt(number));
  return inheritance;
}

base::Fd Inheritance::take(const std::string& name) {
  auto found = files.extract(name);
  return found.empty() ? base::Fd() : std::move(found.mapped());
}

std::vector<std::uint64_t> Inheritance::numbers_of(FileKind kind) const {
  std::vector<std::uint64_t> numbers;
  for (const auto& [name, file] : files) {
    std::uint64_t number = 0;
    if (!name.empty()) std::from_chars(name.data() + 1, name.data() + name.size(), number, name_base);
    if (name == file_name(kind, number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

// The path as it was given, so that an upgrade may change where a symbolic link leads.
Program::Program(int argc, char** argv)
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    : path_(std::filesystem::absolute(reinterpret_cast<const char*>(getauxval(AT_EXECFN)))) {
  for (const std::string_view argument : std::span(argv, argv + argc)) {
    if (!argument.starts_with(inherit_option)) arguments_.emplace_back(argument);
  }
}

void Program::run(const std::map<std::string, int>& files, bool is_upgrade) const {
  std::string words = is_upgrade ? "upgrade" : "start";
  for (const auto& [name, number] : files) {
    if (fcntl(number, F_SETFD, 0) != 0) throw base::system_failure("pass a descriptor on");
    words += fmt::format(" {} {}", name, number);
  }
  const base::Fd manifest(memfd_create("manifest", 0));
  if (!manifest) throw base::system_failure("list the descriptors to pass on");
  write_at(manifest, 0, words);
  run_with(fmt::format("{}{}", inherit_option, manifest.get()));
}

void Program::check_reads(std::uint32_t version) const {
  const pid_t trial = fork();
  if (trial < 0) throw base::system_failure("fork");
  if (trial == 0) {
    try {
      alarm(10);
      run_with(fmt::format("--reads-journal={}", version));
    } catch (const Error&) {
      _exit(EXIT_FAILURE);
    }
  }
  int status = 0;
  if (waitpid(trial, &status, 0) == trial && status == 0) return;
  throw base::error(ErrorCode::unavailable,
                    "{} does not start with these options, or is too old for version {} of the journal",
                    base::quote(path_.native()), version);
}

void Program::run_with(const std::string& last_argument) const {
  std::vector<const char*> words(arguments_.size());
  std::ranges::transform(arguments_, words.begin(), &std::string::c_str);
  words.insert(words.end(), {last_argument.c_str(), nullptr});
  execv(path_.c_str(), const_cast<char* const*>(words.data()));
  throw base::file_failure("start", path_);
}

}  // namespace tensorbus::store
