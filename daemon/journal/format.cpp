#include "daemon/journal/format.h"

#include <cstring>

#include "base/errors.h"
#include "proto/protocol_error.h"

namespace tensorbus::journal {
namespace {

constexpr std::string_view magic = "tensorbus journal\n";

void append_word(std::string& bytes, std::size_t number) {
  const auto word = static_cast<std::uint32_t>(number);
  bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
}

std::optional<std::uint32_t> take_word(std::string_view& bytes) {
  std::uint32_t word = 0;
  if (bytes.size() < sizeof word) return std::nullopt;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

}  // namespace

std::string journal_header() {
  std::string bytes(magic);
  append_word(bytes, journal_version);
  return bytes;
}

void append_framed(std::string& bytes, const Record& record) {
  append_word(bytes, record.ByteSizeLong());
  if (!record.AppendToString(&bytes))
    throw base::error(ErrorCode::unavailable, "a record is too large for the journal");
}

core::Snapshot read_snapshot(std::string_view bytes) {
  if (!bytes.starts_with(magic)) throw proto::ProtocolError("the journal has no header");
  bytes.remove_prefix(magic.size());
  if (const std::uint32_t version = take_word(bytes).value_or(0); !can_read_journal(version)) {
    throw base::error(ErrorCode::unavailable,
                      "the journal is of version {}, and this tensorbusd reads up to version {}", version,
                      journal_version);
  }
  core::Snapshot snapshot;
  Record record;
  for (auto length = take_word(bytes); length && *length <= bytes.size(); length = take_word(bytes)) {
    if (!record.ParseFromArray(bytes.data(), static_cast<int>(*length)))
      throw proto::ProtocolError("the journal has a malformed record");
    bytes.remove_prefix(*length);
    snapshot.apply(record);
  }
  return snapshot;
}

}  // namespace tensorbus::journal
