// A stream gives the same frames however it is cut into reads.
#include <sys/socket.h>

#include <array>

#include "base/passing.h"
#include "proto/frames.h"
#include "proto/protocol_error.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {
namespace {

// Bit n of `attached` says whether the nth write has a descriptor.
std::vector<std::string> frames_of(std::string_view stream, std::size_t bytes_in_a_write, unsigned attached) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "there is a socket pair");
  const base::Fd writing(ends[0]);
  const base::Fd reading(ends[1]);
  const base::Fd file(dup(STDERR_FILENO));
  std::vector<std::string> frames;
  proto::FrameReader reader;
  try {
    for (; !stream.empty(); attached >>= 1) {
      const std::string_view part = stream.substr(0, bytes_in_a_write);
      stream.remove_prefix(part.size());
      require(
          base::send_with(writing.get(), part, attached % 2 == 1 ? &file : nullptr, 0) == std::ssize(part),
          "the socket has room");
      while (reader.fill(reading.get(), bytes_in_a_write / 2 + 1) > 0U) {
        while (const auto frame = reader.next()) frames.emplace_back(frame->payload);
      }
    }
  } catch (const proto::ProtocolError& violation) {
    frames.emplace_back(violation.what());
  }
  return frames;
}

}  // namespace

void try_input(std::string_view input) {
  if (input.size() < 3) return;
  const std::size_t bytes_in_a_write = 1 + static_cast<std::uint8_t>(input[0]);
  const std::string_view stream = input.substr(3, 32 << 10);
  require(frames_of(stream, bytes_in_a_write, 0) == frames_of(stream, stream.size(), 0),
          "cuts change nothing");
  frames_of(stream, bytes_in_a_write,
            static_cast<std::uint8_t>(input[1]) * 256U + static_cast<std::uint8_t>(input[2]));
}

}  // namespace tensorbus::fuzz
