#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "daemon/core/recorder.h"
#include "daemon/store/store.h"

namespace tensorbus::journal {

class Record;

// Keeps what must outlast a crash: descriptors in the store, and records in a memfd that is in the store too.
// It does nothing before its first rewrite(), or after close().
class Journal final : public core::Recorder {
 public:
  using Sink = std::function<void(const Record&)>;
  using Answer = std::pair<proto::Id128, std::uint64_t>;
  using Answers = std::map<proto::Id128, std::uint64_t>;

  // `number` is that of the newest journal in the store, or 0.
  Journal(store::Store& store, std::uint64_t number) : store_(store), number_(number) {}

  // Replaces the file, at one stroke, with one that has the records which `write` gives. Throws Error.
  void rewrite(const std::function<void(const Sink&)>& write);
  // It has grown far past what it stands for, or has missed a record.
  [[nodiscard]] bool wants_rewrite() const { return bytes_ >= rewrite_at_bytes_; }
  // What is destroyed from now on stays in the store, for the next broker.
  void close() { file_ = base::Fd(); }

  // Throws Error.
  void keep_socket(core::PeerId peer, const base::Fd& socket);
  void peer_gone(core::PeerId peer);

  // What the calls that took effect before a crash were owed, by token.
  [[nodiscard]] const Answers& answers() const { return answers_; }
  void inherit(std::span<const Answer> answers);
  // Those that a client may ask for after the next crash: the latest, whose replies may not have left, and
  // all that were inherited while any client has yet to rejoin.
  void save_answers(const Sink& sink, bool has_ghosts) const;
  [[nodiscard]] const base::Fd& file() const { return file_; }
  [[nodiscard]] std::string name() const { return store::file_name(store::FileKind::journal, number_); }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

  void name_put(const std::string& name, std::uint64_t version, const core::Stored& stored,
                proto::Id128 token) override;
  void name_deleted(const std::string& name, proto::Id128 token) override { name_put(name, 0, {}, token); }
  void bound(std::span<const core::Binding> bindings) override;
  void segment_ready(const core::Segment& segment) override;
  void segment_used(core::SegmentId segment, core::PeerId peer) override;
  void segment_gone(core::SegmentId segment) override;
  void unbound(proto::StorageId meta) override;
  void grown(const proto::StorageSpec& meta) override;
  void channel_ended(const core::ChannelEnd& end) override;
  void peer_named(core::PeerId peer, const std::string& description) override;

 private:
  void remember(const Answer& answer);
  void append(const Record& record);
  void append_or_rewrite_soon(const Record& record) noexcept;

  store::Store& store_;
  std::uint64_t number_;
  base::Fd file_;
  std::uint64_t bytes_ = 0;
  std::uint64_t rewrite_at_bytes_ = 0;
  Answers answers_;
  std::deque<Answer> latest_answers_;
};

}  // namespace tensorbus::journal
