#include "daemon/core/recorder.h"

#include "daemon/core/storages.h"

namespace tensorbus::core {
namespace {

constexpr std::size_t most_gathered_bytes = 256 << 10;
constexpr std::size_t bytes_in_any_record = 64;

}  // namespace

Recorder Recorder::for_snapshot(Sink sink) const {
  Recorder whole(names_);
  whole.sink_ = std::move(sink);
  whole.is_snapshot_ = true;
  return whole;
}

void Recorder::set_sink(Sink sink) {
  sink_ = nullptr;
  flush();
  sink_ = std::move(sink);
}

journal::Changes& Recorder::add(std::size_t bytes) {
  if (gathered_bytes_ >= most_gathered_bytes) flush();
  gathered_bytes_ += bytes_in_any_record + bytes;
  return changes_;
}

void Recorder::flush() {
  if (sink_ && has_records()) sink_(changes_);
  // Clear() keeps all memory for the next records, which is right only for small ones.
  if (std::exchange(gathered_bytes_, 0) >= most_gathered_bytes) journal::Changes().Swap(&changes_);
  changes_.Clear();
}

std::uint64_t Recorder::number_of(const SharedBundle& bundle) {
  const bool is_new = is_snapshot_ ? in_snapshot_.insert(bundle->number).second : bundle->number == 0;
  if (!is_new) return bundle->number;
  if (!is_snapshot_) bundle->number = new_number();
  journal::Bundle& saved = *add(bundle->encoded_bytes()).add_bundles();
  saved.set_number(bundle->number);
  bundle->write_to(*saved.mutable_content());
  return bundle->number;
}

std::string Recorder::name_of(const base::SharedFd& file) const {
  return file && names_ ? names_(*file) : "";
}

std::uint64_t nanoseconds_of(Time time) {
  return static_cast<std::uint64_t>(std::chrono::nanoseconds(time.time_since_epoch()).count());
}

}  // namespace tensorbus::core
