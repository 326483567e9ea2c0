#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

namespace tensorbus::proto {

// One call of a service.
struct CallKey {
  std::uint64_t inbox = 0;   // The serial of the queue that its caller takes answers from.
  std::uint64_t number = 0;  // Chosen by the caller, and never used again with that inbox.

  auto operator<=>(const CallKey&) const = default;
};

// What the metadata of a service's bundles starts with, in the host's byte order. The text of an error
// follows.
struct Envelope {
  enum class Kind : std::uint64_t {  // NOLINT(performance-enum-size): the struct is to have no padding.
    request,
    part,  // Of a streamed answer. Each kind after this one ends its call.
    answer,
    end,  // Of a stream, with no value.
    remote_error,
    worker_lost,
  };

  // Nothing unless the metadata has one.
  static std::optional<Envelope> of(std::string_view metadata) {
    Envelope envelope;
    if (metadata.size() < sizeof envelope) return std::nullopt;
    std::memcpy(static_cast<void*>(&envelope), metadata.data(), sizeof envelope);
    return envelope.kind <= Kind::worker_lost ? std::optional(envelope) : std::nullopt;
  }
  static std::string_view text_of(std::string_view metadata) { return metadata.substr(sizeof(Envelope)); }

  [[nodiscard]] std::string with_text(std::string_view text = {}) const {
    return std::string(reinterpret_cast<const char*>(this), sizeof *this).append(text);
  }
  [[nodiscard]] bool ends_call() const { return kind > Kind::part; }

  CallKey call{};
  Kind kind = Kind::request;
  // In a request, when it was made, on CLOCK_MONOTONIC. In an answer, how long ago that was.
  std::chrono::nanoseconds time{};
};
static_assert(sizeof(Envelope) == 32);

}  // namespace tensorbus::proto
