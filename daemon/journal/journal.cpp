#include "daemon/journal/journal.h"

#include <algorithm>

#include "base/errors.h"

namespace tensorbus::journal {
namespace {

// So much of a tape, and of the buffer for records, is kept for reuse.
constexpr std::uint64_t kept_bytes = 2 << 20;

// Only the compiler could reorder these stores as a successor sees them, since that starts after this process
// has ended.
void store_in_order(Head::Word& word, std::uint64_t value) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  word.store(value, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void add_transfer(Session& session, const Head::Transfer& transfer) {
  const std::uint64_t end = transfer.start + transfer.message.msg_len;
  if (transfer.is_write == 0) return session.set_consumed(std::max(session.consumed(), end));
  if (!session.can_write() || end <= session.written()) return;
  session.mutable_unwritten()->erase(0, end - session.written());
  session.set_written(end);
}

void add_fault(Session& session, std::uint64_t request) {
  session.set_faults(session.suspect() == request ? session.faults() + 1 : 1);
  session.set_suspect(request);
}

}  // namespace

std::string newest_journal(const store::Inheritance& inheritance) {
  const std::vector<std::uint64_t> numbers = inheritance.numbers_of(store::FileKind::journal);
  return numbers.empty() ? "" : store::file_name(store::FileKind::journal, numbers.back());
}

Journal::Journal(store::Store& store, store::Inheritance& inheritance)
    : store_(store), tapes_{Tape(store, inheritance, 0), Tape(store, inheritance, 1)} {
  const std::vector<std::uint64_t> numbers = inheritance.numbers_of(store::FileKind::journal);
  if (!numbers.empty()) {
    head_name_ = newest_journal(inheritance);
    std::string header(journal_header().size(), '\0');
    std::ignore = pread(inheritance.files.at(head_name_).get(), header.data(), header.size(), 0);
    is_stored_ = version_of(header) == journal_version;
  }
  if (is_stored_) {
    core::check_record(head_file_.emplace(inheritance.take(head_name_)).bytes().size() == sizeof(Head),
                       "head");
    side_ = head().commit % 2;
    length_ = head().commit / 2;
    return;
  }
  head_name_ = store::file_name(store::FileKind::journal, numbers.empty() ? 1 : numbers.back() + 1);
  head_file_.emplace().resize(sizeof(Head));
  std::ranges::copy(journal_header(), head().header.begin());
}

Contents Journal::read() const {
  Contents contents = read_contents(tapes_.at(side_).read_first(length_));
  if (const auto moved = contents.sessions.find(head().transfer.peer); moved != contents.sessions.end())
    add_transfer(moved->second, head().transfer);
  if (const auto suspect = contents.sessions.find(head().peer_in_hand); suspect != contents.sessions.end())
    add_fault(suspect->second, head().request_in_hand);
  return contents;
}

void Journal::append(const Changes& changes) try {
  append_framed(framed_, changes);
  tapes_.at(side_).write(length_, framed_);
  length_ += framed_.size();
  framed_.clear();
  if (framed_.capacity() > kept_bytes) framed_.shrink_to_fit();
} catch (const Error& failure) {
  throw std::runtime_error(failure.what());
}

void Journal::commit() {
  store_in_order(head().commit, 2 * length_ + side_);
  store_in_order(head().peer_in_hand, 0);
}

void Journal::rewrite(const std::function<void()>& write) {
  side_ = 1 - side_;
  length_ = 0;
  write();
  commit();
  // A successor takes the newest head, so a new one is stored only once it has records.
  if (!std::exchange(is_stored_, true)) store_.keep(head_name_, head_file_->file());
  tapes_.at(1 - side_).shrink_to(kept_bytes);
  tapes_.at(side_).shrink_to(length_ + kept_bytes);
}

void Journal::note_in_hand(core::PeerId peer, std::uint64_t request) {
  store_in_order(head().peer_in_hand, 0);
  store_in_order(head().request_in_hand, request);
  store_in_order(head().peer_in_hand, peer);
}

mmsghdr& Journal::begin_transfer(core::PeerId peer, bool is_write, std::uint64_t start) {
  Head::Transfer& transfer = head().transfer;
  store_in_order(transfer.peer, 0);
  transfer.message = {};
  store_in_order(transfer.is_write, is_write ? 1 : 0);
  store_in_order(transfer.start, start);
  store_in_order(transfer.peer, peer);
  return transfer.message;
}

void Journal::list_files(std::map<std::string, int>& files) const {
  files.emplace(head_name_, head_file_->file().get());
  for (const Tape& tape : tapes_) tape.list_files(files);
}

}  // namespace tensorbus::journal
