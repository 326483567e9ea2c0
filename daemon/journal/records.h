#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/records.pb.h"
#include "daemon/core/registry.h"

// The bytes of a journal: a header with the format's version, and then records, a length before each.
namespace tensorbus::journal {

inline constexpr std::uint32_t journal_version = 1;

constexpr bool can_read_journal(std::uint32_t version) { return version == journal_version; }

std::string journal_header();
void append_framed(std::string& bytes, const journal::Record& record);

// A staged segment has another name, because it is not in the store.
std::string segment_file_name(core::SegmentId segment, proto::SegmentState state);

journal::Record record_of(const core::Segment& segment);
journal::Record record_of(const std::string& name, std::uint64_t version, const core::Stored& stored);
journal::Record record_of(std::span<const core::Binding> bindings);
journal::Record record_of(const core::ChannelEnd& end);
journal::Record use_record(core::SegmentId segment, core::PeerId peer);
journal::Record peer_record(core::PeerId peer, const std::string& description);

// What a journal comes to, once later records have replaced earlier ones.
struct Contents {
  // A last record that a crash has cut short is left out: its call was never answered.
  // Throws Error for a journal of a later version, and ProtocolError for a damaged one.
  explicit Contents(std::string_view bytes);

  journal::Start start;
  std::map<core::PeerId, journal::Peer> peers;
  std::map<core::SegmentId, journal::Segment> segments;
  std::set<std::pair<core::SegmentId, core::PeerId>> uses;
  std::map<std::string, journal::Name> names;
  std::map<proto::StorageId, core::Binding> bindings;
  std::vector<std::string> grown;
  std::map<std::uint64_t, journal::End> ends;
  std::vector<std::pair<proto::Id128, std::uint64_t>> answers;  // By token, oldest first.
  std::vector<journal::Record> handed_over;

 private:
  void apply(journal::Record& record);
  void apply(journal::Name& name);
  void apply(const journal::Bindings& tables);
};

}  // namespace tensorbus::journal
