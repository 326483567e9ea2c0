#include "daemon/server/socket_io.h"

#include "base/passing.h"

namespace tensorbus::server {

std::optional<std::size_t> SocketIo::peek(Session& session, std::size_t most_bytes) {
  consume(session);
  return session.peek(
      [this, &session](std::span<char> space, std::deque<base::SharedFd>& descriptors) {
        ssize_t count = base::receive_with(session.socket(), space, received_, MSG_PEEK);
        if (count == std::ssize(space) && !received_.empty() && !session.expelled)
          count -= drop_later_descriptors(session.unread().size(), space, descriptors.size());
        for (; !received_.empty(); received_.pop_front())
          descriptors.push_back(keep(std::move(received_.front())));
        return count;
      },
      most_bytes);
}

// A peek that fills its space still brings the next descriptor in the socket, however far behind. So that one
// counts only if a header in the space claims it. A torn header may be the one that does, and is left for the
// next peek: consuming its first byte would close the descriptor.
ssize_t SocketIo::drop_later_descriptors(std::size_t earlier_bytes, std::span<char> space,
                                         std::size_t known) {
  const proto::HeaderSurvey headers =
      proto::survey_headers({space.data() - earlier_bytes, earlier_bytes + space.size()});
  if (headers.descriptors > known) return 0;
  received_.clear();
  return static_cast<ssize_t>(headers.torn_header_bytes);
}

base::SharedFd SocketIo::keep(base::Fd received) try {
  base::SharedFd file = succession_.files().adopt(std::move(received));
  if (file) succession_.files().keep(*file);
  return file;
} catch (const Error& failure) {
  warnings_.add(WarningKind::journal, failure.what());
  return nullptr;
}

void SocketIo::consume(Session& session) {
  while (session.unconsumed() > 0) {
    succession_.commit();
    const std::span<char> space(discarded_.data(),
                                std::min<std::uint64_t>(discarded_.size(), session.unconsumed()));
    const ssize_t count = base::receive_counted(
        session.socket(), space,
        succession_.journal().begin_transfer(session.peer(), false, session.consumed()));
    // Unlike recvmsg, the call reports a client's death before the bytes that are still there, once.
    if (count < 0 && (errno == ECONNRESET || errno == ENOMEM || errno == ENOBUFS)) continue;
    // They can be missing only if the client has kept this end of its socket, and has read them itself.
    session.note_consumed(count > 0 ? static_cast<std::uint64_t>(count) : session.unconsumed());
  }
}

proto::FrameWriter::Status SocketIo::write(Session& session) {
  succession_.commit();
  bool is_first = true;
  return session.flush([&](std::string_view bytes, const base::Fd* descriptor) {
    if (!std::exchange(is_first, false)) succession_.commit();
    return base::send_counted(session.socket(), bytes, descriptor,
                              succession_.journal().begin_transfer(session.peer(), true, session.written()));
  });
}

}  // namespace tensorbus::server
