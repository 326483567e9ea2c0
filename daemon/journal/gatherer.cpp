#include "daemon/journal/gatherer.h"

#include "daemon/journal/conversions.h"

namespace tensorbus::journal {
namespace {

constexpr std::size_t most_gathered_bytes = 256 << 10;
constexpr std::size_t bytes_in_any_record = 64;

}  // namespace

void Gatherer::set_sink(Sink sink) {
  sink_ = nullptr;
  flush();
  sink_ = std::move(sink);
}

void Gatherer::add(const core::records::Record& record) {
  const std::size_t bytes = write_record(batch(), record);
  gathered_bytes_ += bytes;
}

Changes& Gatherer::batch(std::size_t bytes) {
  if (gathered_bytes_ >= most_gathered_bytes) flush();
  gathered_bytes_ += bytes_in_any_record + bytes;
  return changes_;
}

void Gatherer::flush() {
  if (sink_ && has_records()) sink_(changes_);
  // Clear() keeps all memory for the next records, which is right only for small ones.
  if (std::exchange(gathered_bytes_, 0) >= most_gathered_bytes) Changes().Swap(&changes_);
  changes_.Clear();
}

}  // namespace tensorbus::journal
