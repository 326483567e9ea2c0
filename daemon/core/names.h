#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// Values kept under keys, and the calls that wait for them.
class Names {
 public:
  struct Stored {
    SharedBundle bundle;
    bool readonly = false;
    std::optional<std::string> tag;
  };

  struct Wish {
    std::uint64_t newer_than = 0;
    std::optional<std::string> tag;  // With none, any value will do.
    bool create = false;             // If no value will do and nobody is making one, win the right to.
    bool wait = false;
    bool on_any_device = false;
  };

  struct Info {
    std::string name;
    std::uint64_t version;
    const Stored* stored;
  };

  Names(Storages& storages, Outbox& outbox) : storages_(storages), outbox_(outbox) {}

  // Answers with the version. `claim` is the get that won the right to make the name, or 0.
  // With a claim, the answer has the value too.
  void put(Call call, const std::string& name, Stored stored, proto::RequestId claim);
  void get(Call call, const std::string& name, Wish wish);
  void remove(const std::string& name);
  // Ends the call's wait, or passes its right to make a name on to the next in line.
  void cancel(Call call);
  void forget(PeerId peer);

  // In order of name.
  [[nodiscard]] std::vector<Info> list() const;
  [[nodiscard]] std::size_t count() const { return count_; }
  void visit(const BundleVisitor& visitor) const;

 private:
  struct Waiter {
    Call call;
    Wish wish;
  };
  struct Entry {
    Stored stored;  // Has no bundle while the name is only waited for.
    std::uint64_t version = 0;
    std::optional<Call> maker;
    std::list<Waiter> waiters;
  };
  using Entries = std::map<std::string, Entry>;

  // Answers the waiters that can be, and drops the entry if nothing is left of it.
  void serve(Entries::iterator named);
  bool try_answer(Entry& entry, const Waiter& waiter);

  Storages& storages_;
  Outbox& outbox_;
  Entries entries_;
  std::map<Call, Entries::iterator> open_calls_;  // Waiters and makers.
  std::uint64_t last_version_ = 0;                // One counter for all names, so deletion forgets nothing.
  std::size_t count_ = 0;
};

}  // namespace tensorbus::core
