#include "daemon/server/pipes.h"

#include <fcntl.h>
#include <poll.h>

#include <filesystem>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/unix_socket.h"
#include "daemon/core/restorer.h"

namespace tensorbus::server {
namespace {

constexpr std::chrono::milliseconds look_period{200};

// "pipe:[<inode>]" for a pipe that has no name.
std::string identity_of(const base::Fd& path) {
  std::error_code unknown;
  return std::filesystem::read_symlink(base::path_of(path.get()), unknown);
}

base::Fd open_for_writing(const base::Fd& path) {
  return base::Fd(::open(base::path_of(path.get()).c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
}

}  // namespace

std::uint64_t Pipes::add(const base::SharedFd& path, core::Time now) {
  std::string identity = identity_of(*path);
  if (!identity.starts_with("pipe:") || (fcntl(path->get(), F_GETFL) & O_PATH) == 0)
    throw base::invalid("the broker watches only an O_PATH descriptor of a pipe");
  if (const auto known = numbers_.find(identity); known != numbers_.end()) return known->second;
  look_at_all_soon(now);
  if (pipes_.size() >= base::descriptor_limit() / 4)
    throw base::error(ErrorCode::unavailable, "the broker watches {} pipes, and has no room for more",
                      pipes_.size());
  if (!open_for_writing(*path)) throw base::system_failure("watch a pipe");
  insert(++last_number_, {path, std::move(identity)});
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
  if (found == pipes_.end() || !found->second.path) return;
  const base::Fd writer = open_for_writing(*found->second.path);
  if (!writer || (base::poll_for(writer.get(), 0) & POLLERR) == 0) return;
  tickets_.revoke_all_in(number);
  numbers_.erase(found->second.identity);
  pipes_.erase(found);
  record(recorder_, number);
}

void Pipes::record(journal::Gatherer& recorder, std::uint64_t number) const {
  journal::File& saved = *recorder.batch().add_pipes();
  saved.set_number(number);
  if (const auto found = pipes_.find(number); found != pipes_.end())
    saved.set_name(found->second.path ? recorder.name_of(found->second.path) : "lost");
}

void Pipes::save(journal::Gatherer& recorder) const {
  recorder.add(core::records::Counters{.last_pipe = last_number_});
  for (const auto& [number, pipe] : pipes_) record(recorder, number);
}

// A pipe whose descriptor the store has lost stays listed, or it would count as one with no readers.
void Pipes::restore(core::Restorer& restorer, const journal::Contents& contents) {
  last_number_ = restorer.saved.counters.last_pipe;
  for (const auto& [number, saved] : contents.pipes) {
    const base::SharedFd path = restorer.file_named(saved.name());
    insert(number, {path, path ? identity_of(*path) : ""});
  }
}

}  // namespace tensorbus::server
