#include "daemon/server/pipes.h"

#include <fcntl.h>
#include <poll.h>

#include <filesystem>

#include "base/errors.h"
#include "base/socket_watch.h"
#include "base/system_limits.h"
#include "base/unix_socket.h"
#include "daemon/core/restorer.h"

namespace tensorbus::server {
namespace {

constexpr std::chrono::milliseconds look_period{200};

}  // namespace

Pipes::Pipe::Pipe(base::SharedFd its_file, std::uint32_t its_socket)
    : file(std::move(its_file)), socket(its_socket) {
  if (!file) return;
  std::error_code unknown;
  // "pipe:[<inode>]" for a pipe that has no name.
  identity = socket != 0 ? fmt::format("socket:[{}]", socket)
                         : std::filesystem::read_symlink(base::path_of(file->get()), unknown).native();
}

bool Pipes::Pipe::has_readers() const {
  if (socket != 0) return base::look_at_socket(*file, socket).has_value();
  const base::Fd writer(::open(base::path_of(file->get()).c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
  if (!writer) throw base::system_failure("watch a pipe");
  return (base::poll_for(writer.get(), 0) & POLLERR) == 0;
}

std::uint64_t Pipes::add(const base::SharedFd& file, std::uint32_t socket, core::Time now) {
  Pipe pipe(file, socket);
  const bool is_path_of_pipe =
      pipe.identity.starts_with("pipe:") && (fcntl(file->get(), F_GETFL) & O_PATH) != 0;
  if (socket != 0 ? !base::is_socket_watch(*file) : !is_path_of_pipe)
    throw base::invalid(
        "the broker watches only an O_PATH descriptor of a pipe, or a socket through sock_diag");
  if (const auto known = numbers_.find(pipe.identity); known != numbers_.end()) return known->second;
  look_at_all_soon(now);
  if (pipes_.size() >= base::descriptor_limit() / 4)
    throw base::error(ErrorCode::unavailable, "the broker watches {} pipes, and has no room for more",
                      pipes_.size());
  std::ignore = pipe.has_readers();
  insert(++last_number_, std::move(pipe));
  recorder_.add(core::records::Counters{.last_pipe = last_number_});
  return last_number_;
}

void Pipes::insert(std::uint64_t number, Pipe pipe) {
  numbers_.emplace(pipe.identity, number);
  pipes_.emplace(number, std::move(pipe));
  record(recorder_, number);
}

void Pipes::look_at_all_soon(core::Time now) {
  looks_at_all_ = true;
  if (!pipes_.empty() && !next_look_) next_look_ = now + look_period;
}

void Pipes::advance(core::Time now) {
  if (next_look_ && now >= *next_look_) {
    next_look_.reset();
    if (std::exchange(looks_at_all_, false)) {
      for (auto next = pipes_.begin(); next != pipes_.end();) look_at(next++->first);
    } else {
      for (const std::uint64_t number : tickets_.pipes()) look_at(number);
    }
  }
  if (!next_look_ && tickets_.has_any_in_pipes()) next_look_ = now + look_period;
}

void Pipes::look_at(std::uint64_t number) {
  const auto found = pipes_.find(number);
  try {
    if (found == pipes_.end() || !found->second.file || found->second.has_readers()) return;
  } catch (const Error&) {
    return;  // A later look may tell.
  }
  tickets_.end_all_in(number);
  numbers_.erase(found->second.identity);
  pipes_.erase(found);
  record(recorder_, number);
}

void Pipes::record(journal::Gatherer& recorder, std::uint64_t number) const {
  journal::File& saved = *recorder.batch().add_pipes();
  saved.set_number(number);
  if (const auto found = pipes_.find(number); found != pipes_.end()) {
    saved.set_name(found->second.file ? recorder.name_of(found->second.file) : "lost");
    saved.set_socket(found->second.socket);
  }
}

void Pipes::save(journal::Gatherer& recorder) const {
  recorder.add(core::records::Counters{.last_pipe = last_number_});
  for (const auto& [number, pipe] : pipes_) record(recorder, number);
}

// A pipe whose descriptor the store has lost stays listed, or it would count as one with no readers.
void Pipes::restore(core::Restorer& restorer, const journal::Contents& contents) {
  last_number_ = restorer.saved.counters.last_pipe;
  for (const auto& [number, saved] : contents.pipes)
    insert(number, {restorer.file_named(saved.name()), saved.socket()});
}

}  // namespace tensorbus::server
