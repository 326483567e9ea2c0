#include "daemon/journal/contents.h"

#include "daemon/journal/conversions.h"

namespace tensorbus::journal {
namespace {

template <typename Map>
void swap_in_or_erase(Map& map, const typename Map::key_type& key, typename Map::mapped_type& record,
                      bool stays) {
  if (stays) {
    map[key].Swap(&record);
  } else {
    map.erase(key);
  }
}

void erase_front(std::string& bytes, std::uint64_t count) { bytes.erase(0, count); }

template <typename Entry>
void erase_front(google::protobuf::RepeatedPtrField<Entry>& list, std::uint64_t count) {
  list.DeleteSubrange(0, static_cast<int>(count));
}

// With `lazily` it waits until half can go, so that a long backlog is not moved for each write.
template <typename Sequence>
void keep_last(Sequence& sequence, std::uint64_t count, bool lazily) {
  const auto size = static_cast<std::uint64_t>(sequence.size());
  core::check_record(count <= size, "session");
  if (!lazily || count <= size / 2) erase_front(sequence, size - count);
}

void keep_what_is_left(Session& session, bool lazily) {
  keep_last(*session.mutable_unhandled(), session.unhandled_count(), lazily);
  keep_last(*session.mutable_unwritten(), session.unwritten_count(), lazily);
  keep_last(*session.mutable_attachments(), session.attachments_count(), lazily);
  keep_last(*session.mutable_undelivered(), session.undelivered_count(), lazily);
  keep_last(*session.mutable_for_child(), session.for_child_count(), lazily);
}

void apply_session(Session& known, Session& news) {
  const auto put_behind = [](std::string& earlier, std::string& later) { later.swap(earlier.append(later)); };
  const auto list_behind = [](auto& earlier, auto& later) {
    earlier.MergeFrom(later);
    later.Swap(&earlier);
  };
  put_behind(*known.mutable_unhandled(), *news.mutable_unhandled());
  put_behind(*known.mutable_unwritten(), *news.mutable_unwritten());
  put_behind(*known.mutable_for_child(), *news.mutable_for_child());
  list_behind(*known.mutable_attachments(), *news.mutable_attachments());
  list_behind(*known.mutable_undelivered(), *news.mutable_undelivered());
  known.Swap(&news);
  keep_what_is_left(known, true);
}

}  // namespace

void Contents::apply(Changes& changes) {
  read_records(changes, core);
  for (Session& session : *changes.mutable_sessions()) apply_session(sessions[session.peer()], session);
  for (WaitingCall& call : *changes.mutable_calls())
    swap_in_or_erase(calls, {call.peer(), call.id()}, call, !call.request().empty());
  for (File& mark : *changes.mutable_marks())
    swap_in_or_erase(marks, mark.number(), mark, !mark.name().empty());
  for (File& pipe : *changes.mutable_pipes())
    swap_in_or_erase(pipes, pipe.number(), pipe, !pipe.name().empty());
  for (const core::PeerId peer : changes.gone_sessions()) {
    sessions.erase(peer);
    calls.erase(calls.lower_bound({peer, 0}), calls.upper_bound({peer, UINT64_MAX}));
  }
}

void Contents::finish() {
  for (auto& [peer, session] : sessions) keep_what_is_left(session, false);
}

}  // namespace tensorbus::journal
