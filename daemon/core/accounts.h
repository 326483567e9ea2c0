#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <unordered_map>

#include "daemon/core/outbox.h"

// What each connection uses of the broker's own memory and descriptors.
namespace tensorbus::core {

enum class Resource : std::uint8_t {
  queued_bytes,      // Of the values that it has sent to channels.
  subscribed_bytes,  // Of the values that wait in its subscriptions.
  kept_bytes,        // Of its names, its tickets, and the channels that it has finished.
  tickets,
  handles,  // Also its claims on names, and the blocks that it lends.
  segments,
};

struct ClientLimits {
  std::uint64_t memory_bytes = proto::default_client_memory_bytes;  // For each of the three kinds of bytes.
  std::uint64_t segments = std::numeric_limits<std::uint64_t>::max();
};

struct ClientLimit {
  PeerId peer = 0;  // 0 once it has gone.
  Resource resource{};
  std::uint64_t limit = 0;
  std::uint64_t used = 0;

  [[nodiscard]] bool is_spent() const { return used >= limit; }
  // For bytes. From here on, not even an empty queue takes a value.
  [[nodiscard]] bool is_overdrawn() const { return used >= limit + max_value_bytes; }
  // For bytes. Values that were on their way when the limit was overdrawn cannot take it this far.
  [[nodiscard]] bool is_ignored() const { return used >= limit + 4 * max_value_bytes; }
  // Says which limit is reached, and what to do.
  [[nodiscard]] Error refusal() const;
};

using SharedLimit = std::shared_ptr<ClientLimit>;

// An amount that counts against a client's limit, and is given back when this is destroyed. It may outlive
// the connection.
class LimitCharge {
 public:
  LimitCharge() = default;
  // With no limit, nobody pays.
  LimitCharge(SharedLimit limit, std::uint64_t amount) : limit_(std::move(limit)), amount_(amount) {
    if (limit_) limit_->used += amount_;
  }
  LimitCharge(LimitCharge&&) noexcept = default;
  LimitCharge& operator=(LimitCharge&& other) noexcept {
    std::swap(limit_, other.limit_);
    std::swap(amount_, other.amount_);
    return *this;
  }
  ~LimitCharge() {
    if (limit_) limit_->used -= amount_;
  }

  [[nodiscard]] const SharedLimit& limit() const { return limit_; }
  // 0 if there is none.
  [[nodiscard]] PeerId payer() const { return limit_ ? limit_->peer : 0; }

 private:
  SharedLimit limit_;
  std::uint64_t amount_ = 0;
};

class Accounts {
 public:
  explicit Accounts(ClientLimits limits) : limits_(limits) {}

  SharedLimit limit(PeerId peer, Resource resource);
  // Throws the limit's refusal if it is spent already.
  LimitCharge charge(PeerId peer, Resource resource, std::uint64_t amount = 1);
  // From now on, nobody pays what is still charged to it.
  void forget(PeerId peer);

 private:
  using Account = std::array<ClientLimit, static_cast<std::size_t>(Resource::segments) + 1>;

  ClientLimits limits_;
  std::unordered_map<PeerId, std::shared_ptr<Account>> accounts_;
};

}  // namespace tensorbus::core
