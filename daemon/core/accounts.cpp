#include "daemon/core/accounts.h"

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::core {

Error ClientLimit::refusal() const {
  const auto too_large = [this](std::string_view what, std::string_view remedy) {
    return base::error(ErrorCode::out_of_memory,
                       "{} take {} of the broker's own memory, and the limit is {}. {}, or raise tensorbusd "
                       "--client-memory.",
                       what, base::describe_bytes(used), base::describe_bytes(limit), remedy);
  };
  const auto too_many = [this](std::string_view what, std::string_view remedy) {
    return base::error(ErrorCode::unavailable, "a process may have at most {} {}. {}.", limit, what, remedy);
  };
  switch (resource) {
    case Resource::queued_bytes:
      return too_large("this process's queued values", "Have some received");
    case Resource::subscribed_bytes:
      return too_large("a subscriber's unread values", "Have it receive some");
    case Resource::kept_bytes:
      return too_large("this process's names and tickets", "Delete some");
    case Resource::tickets:
      return too_many("tickets", "Redeem or cancel some");
    case Resource::handles:
      return too_many("handles, names in the making and lent blocks", "Close some");
    case Resource::segments:
      break;
  }
  return too_many("segments, one for each readonly name among them",
                  "Delete some, or raise the broker's limit on open files");
}

SharedLimit Accounts::limit(PeerId peer, Resource resource) {
  std::shared_ptr<Account>& account = accounts_[peer];
  if (!account) {
    account = std::make_shared<Account>(Account{{{peer, Resource::queued_bytes, limits_.memory_bytes},
                                                 {peer, Resource::subscribed_bytes, limits_.memory_bytes},
                                                 {peer, Resource::kept_bytes, limits_.memory_bytes},
                                                 {peer, Resource::tickets, proto::max_tickets},
                                                 {peer, Resource::handles, proto::max_handles},
                                                 {peer, Resource::segments, limits_.segments}}});
  }
  return {account, &account->at(static_cast<std::size_t>(resource))};
}

void Accounts::forget(PeerId peer) {
  const auto gone = accounts_.extract(peer);
  if (gone.empty()) return;
  for (ClientLimit& limit : *gone.mapped()) limit.peer = 0;
}

LimitCharge Accounts::charge(PeerId peer, Resource resource, std::uint64_t amount) {
  SharedLimit found = limit(peer, resource);
  if (found->is_spent()) throw found->refusal();
  return {std::move(found), amount};
}

}  // namespace tensorbus::core
