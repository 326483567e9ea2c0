#pragma once

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <string>
#include <string_view>

#include "daemon/journal/contents.h"

// The bytes of a journal. docs/internals/protocol.md describes them.
namespace tensorbus::journal {

inline constexpr std::uint32_t journal_version = 2;

constexpr bool can_read_journal(std::uint32_t version) { return version >= 1 && version <= journal_version; }

// The file that stands for a journal. The broker may die between any two of its stores.
struct Head {
  using Word = std::atomic<std::uint64_t>;

  std::array<char, 24> header;  // journal_header(), and then zeros.
  // Twice the length of the records that count, and 1 more if they are on the second tape.
  Word commit;

  // The request that is being handled. The peer is 0 if there is none.
  Word peer_in_hand;
  Word request_in_hand;

  // The last system call that moved a client's bytes, unless `peer` is 0. The kernel itself puts their number
  // in `message`, so that is right even if the broker is killed in the call.
  struct Transfer {
    Word peer;
    Word is_write;
    Word start;  // In the stream.
    mmsghdr message;
  } transfer;
};

std::string journal_header();
// Throws Error for a journal of a later version, and ProtocolError for what is none.
std::uint32_t version_of(std::string_view journal);

void append_framed(std::string& bytes, const Changes& changes);
// Takes the next record's bytes off the front. False at the end, or at a record that is cut short.
bool take_framed(std::string_view& bytes, std::string_view& record);
// Throws ProtocolError.
Contents read_contents(std::string_view records);

}  // namespace tensorbus::journal
