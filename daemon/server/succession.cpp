#include "daemon/server/succession.h"

#include <spdlog/spdlog.h>

#include "base/text.h"
#include "daemon/journal/version1.h"
#include "daemon/store/whole_file.h"

namespace tensorbus::server {
namespace {

constexpr std::uint64_t mebibyte = 1 << 20;

std::uint64_t data_end(const base::Fd& file) {
  off_t end = 0;
  for (off_t data = 0; (data = lseek(file.get(), end, SEEK_DATA)) >= 0;)
    end = lseek(file.get(), data, SEEK_HOLE);
  return static_cast<std::uint64_t>(end);
}

}  // namespace

Succession::Succession(store::Inheritance inheritance, store::Program program)
    : inheritance_(std::move(inheritance)),
      program_(std::move(program)),
      is_first_(journal::newest_journal(inheritance_).empty()),
      store_(inheritance_),
      files_(store_, inheritance_),
      journal_(store_, inheritance_) {}

journal::Contents Succession::read_inherited() {
  if (journal_.is_inherited()) return journal_.read();
  return journal::read_version1(
      store::read_whole(inheritance_.files.at(journal::newest_journal(inheritance_))),
      inheritance_.is_upgrade, [this](const std::string& name) {
        const auto found = inheritance_.files.find(name);
        return found == inheritance_.files.end() ? 0 : data_end(found->second);
      });
}

std::vector<core::Call> Succession::take_over(BrokerState& state) {
  state_ = &state;
  std::unique_ptr<Restoration> restoration;
  if (!is_first_) {
    restoration =
        state.restore(read_inherited(), [this](const std::string& name) { return files_.claim(name); });
    if (!inheritance_.is_upgrade) ++state.crashes;
    state.record_changes();
  }
  rewrite_journal();
  state.recorder.set_sink([this](const journal::Changes& changes) { journal_.append(changes); });
  // The last broker stored each of these and died before it committed that, or committed that it had gone and
  // died before it dropped it.
  for (const auto& [name, file] : std::exchange(inheritance_.files, {})) store_.drop(name);
  if (!restoration) return {};
  if (const auto& lost = restoration->restorer.lost_names; !lost.empty()) {
    spdlog::error(
        "{} names are lost, {} among them, because the store lacks their memory. Raise "
        "FileDescriptorStoreMax.",
        lost.size(), base::quote(lost.front()));
  }
  return state.resume(std::move(restoration), std::chrono::steady_clock::now());
}

void Succession::commit() {
  state_->record_changes();
  journal_.commit();
  state_->registry.channels().boards().publish();
  for (const EventWriter::Punch& punch : state_->events.take_punches())
    reclaimer_.punch(*punch.file, punch.offset, punch.bytes);
  if (files_.has_unused()) reclaimer_.close(files_.drop_unused());
}

void Succession::end_turn(core::Time now) {
  // A rewrite costs as much as the state is large, so the journal may first grow by as much again, or by more
  // while it is small enough to be read quickly.
  const std::uint64_t allowance =
      std::max({mebibyte, snapshot_bytes_, std::min(4 * snapshot_bytes_, 32 * mebibyte)});
  const bool must_rewrite =
      journal_.bytes() >= snapshot_bytes_ + allowance || now >= next_deadline().value_or(core::Time::max());
  if (must_rewrite || state_->recorder.has_records() || files_.has_unused() ||
      state_->registry.channels().boards().has_unpublished()) {
    commit();
  }
  if (must_rewrite) rewrite_journal();
}

// The state may have shrunk, and with no further requests the journal would stay large.
std::optional<core::Time> Succession::next_deadline() const {
  if (journal_.bytes() < 2 * mebibyte || journal_.bytes() == snapshot_bytes_) return std::nullopt;
  return next_tidying_;
}

void Succession::rewrite_journal() {
  const core::Time start = std::chrono::steady_clock::now();
  journal_.rewrite(
      [this] { state_->save([this](const journal::Changes& changes) { journal_.append(changes); }); });
  snapshot_bytes_ = journal_.bytes();
  next_tidying_ = start + std::chrono::seconds(2) + 50 * (std::chrono::steady_clock::now() - start);
}

void Succession::hand_over(int listener) {
  program_.check_reads(journal::journal_version);
  commit();
  reclaimer_.finish();
  std::map<std::string, int> files = files_.all();
  journal_.list_files(files);
  files.emplace(store::listener_name, listener);
  if (const base::Fd* keeper = store_.keeper()) files.emplace(store::keeper_name, keeper->get());
  program_.run(files, true);
}

}  // namespace tensorbus::server
