#include "daemon/journal/format.h"

#include <cstring>
#include <optional>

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

std::uint32_t version_of(std::string_view journal) {
  if (!journal.starts_with(magic)) throw proto::ProtocolError("the journal has no header");
  journal.remove_prefix(magic.size());
  const std::uint32_t version = take_word(journal).value_or(0);
  if (can_read_journal(version)) return version;
  throw base::error(ErrorCode::unavailable,
                    "the journal is of version {}, and this tensorbusd reads up to version {}", version,
                    journal_version);
}

void append_framed(std::string& bytes, const Changes& changes) {
  const std::size_t size = changes.ByteSizeLong();
  if (size > INT32_MAX) throw base::error(ErrorCode::unavailable, "a record is too large for the journal");
  append_word(bytes, size);
  bytes.resize(bytes.size() + size);
  changes.SerializeWithCachedSizesToArray(
      reinterpret_cast<std::uint8_t*>(bytes.data() + bytes.size() - size));
}

bool take_framed(std::string_view& bytes, std::string_view& record) {
  const std::optional<std::uint32_t> length = take_word(bytes);
  if (!length || *length > bytes.size()) return false;
  record = bytes.substr(0, *length);
  bytes.remove_prefix(*length);
  return true;
}

Contents read_contents(std::string_view records) {
  Contents contents;
  Changes changes;
  for (std::string_view record; !records.empty(); contents.apply(changes)) {
    if (!take_framed(records, record) ||
        !changes.ParseFromArray(record.data(), static_cast<int>(record.size())))
      throw proto::ProtocolError("the journal has a malformed record");
  }
  contents.finish();
  return contents;
}

}  // namespace tensorbus::journal
