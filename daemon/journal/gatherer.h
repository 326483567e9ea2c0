#pragma once

#include <functional>

#include "daemon/core/recorder.h"
#include "daemon/journal/records.pb.h"

namespace tensorbus::journal {

// Gathers the core's records and the server's into batches, and hands those to a sink.
class Gatherer final : public core::Recorder {
 public:
  using Sink = std::function<void(const Changes&)>;

  // It keeps nothing until it has a sink.
  using Recorder::Recorder;
  // What has been gathered so far is dropped.
  void set_sink(Sink sink);

  void add(const core::records::Record& record) override;
  // For one more record, with about so many bytes in its strings and lists. The records before it may go to
  // the sink first, so finish one before the next call here.
  Changes& batch(std::size_t bytes = 0);
  [[nodiscard]] bool has_records() const { return gathered_bytes_ > 0; }
  void flush();

 private:
  Sink sink_;
  Changes changes_;
  std::size_t gathered_bytes_ = 0;
};

}  // namespace tensorbus::journal
