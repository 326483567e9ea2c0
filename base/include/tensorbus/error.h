#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include <tensorbus/export.h>

namespace tensorbus {

/// The numbers are part of the wire protocol.
enum class ErrorCode : std::uint8_t {
  invalid_argument = 1,
  not_found = 2,          ///< No such name, channel, ticket or key.
  timeout = 3,            ///< A wait ended. Nothing was consumed.
  out_of_memory = 4,      ///< The broker's quota, or the system's memory, is used up.
  broker_lost = 5,        ///< No broker answers. Tensors stay valid.
  permission_denied = 6,  ///< This user may not connect, or this tensor may not be written.
  closed = 7,             ///< The handle is closed, or its channel has ended.
  unavailable = 8,        ///< There is no such GPU or driver, or the system refused something else.
  owner_gone = 9,         ///< The lender of a storage, or the owner of a channel, has gone.
  worker_lost = 10,       ///< The worker that had the request has gone.
  remote_error = 11,      ///< The worker failed the request, or dropped it unanswered.
  interrupted = 12,       ///< See set_interrupt_check().
  would_block = 13,       ///< See Pending.
};

/// What tensorbus throws. what() says what was asked and what stood in the way.
class TENSORBUS_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// An earlier send was refused, because its channel had ended. The code is `closed`, but the handle may still
/// have values to receive, so iteration throws this instead of stopping.
class TENSORBUS_API LateRefusal : public Error {
 public:
  explicit LateRefusal(const Error& reason) : Error(reason) {}
};

}  // namespace tensorbus
