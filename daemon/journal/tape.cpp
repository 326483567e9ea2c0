#include "daemon/journal/tape.h"

#include <algorithm>

#include "base/system_limits.h"
#include "proto/limits.h"
#include "proto/protocol_error.h"

namespace tensorbus::journal {

Tape::Tape(store::Store& store, store::Inheritance& inheritance, std::uint64_t side)
    : store_(store), side_(side) {
  while (base::Fd file = inheritance.take(name_of(parts_.size())))
    size_ += parts_.emplace_back(std::move(file)).bytes().size();
  // Now, because the broker may be out of descriptors when it first needs this tape.
  if (parts_.empty()) add_part();
}

std::string Tape::name_of(std::size_t part) const {
  return store::file_name(store::FileKind::tape, 2 * part + side_);
}

void Tape::add_part() {
  const std::string name = name_of(parts_.size());
  store_.keep(name, parts_.emplace_back().file());
}

void Tape::grow_to(std::uint64_t size) {
  constexpr std::uint64_t step = 256 << 10;
  const std::uint64_t wanted = proto::round_up(size + size_ / 4, step);
  const std::uint64_t largest_part = base::file_size_limit();
  while (size_ < size) {
    if (parts_.back().bytes().size() >= largest_part) add_part();
    const std::uint64_t before = parts_.back().bytes().size();
    const std::uint64_t growth = std::min(wanted - size_, largest_part - before);
    parts_.back().resize(before + growth);
    size_ += growth;
  }
}

void Tape::write(std::uint64_t offset, std::string_view bytes) {
  if (offset + bytes.size() > size_) grow_to(offset + bytes.size());
  for (auto part = parts_.begin(); !bytes.empty(); ++part) {
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, part->bytes().size());
    const std::span<char> room = part->bytes().subspan(skipped);
    bytes.remove_prefix(bytes.copy(room.data(), room.size()));
    offset -= skipped;
  }
}

std::string Tape::read_first(std::uint64_t size) const {
  if (size > size_) throw proto::ProtocolError("the store has lost a part of the journal");
  std::string bytes;
  bytes.reserve(size);
  for (const MappedFile& part : parts_)
    bytes.append(part.bytes().data(), std::min<std::uint64_t>(part.bytes().size(), size - bytes.size()));
  return bytes;
}

void Tape::shrink_to(std::uint64_t size) {
  while (size_ > size) {
    const std::uint64_t last = parts_.back().bytes().size();
    const std::uint64_t cut = std::min(last, size_ - size);
    parts_.back().resize(last - cut);
    size_ -= cut;
    if (cut < last || parts_.size() == 1) return;
    parts_.pop_back();
    store_.drop(name_of(parts_.size()));
  }
}

void Tape::list_files(std::map<std::string, int>& files) const {
  for (std::size_t part = 0; part < parts_.size(); ++part)
    files.emplace(name_of(part), parts_[part].file().get());
}

}  // namespace tensorbus::journal
