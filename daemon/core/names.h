#pragma once

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// What a name stands for.
struct Stored {
  SharedBundle bundle;
  bool readonly = false;
  std::optional<std::string> tag;
};

// Values kept under keys, and the calls that wait for them.
class Names {
 public:
  struct GetOptions {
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

  Names(Storages& storages, Accounts& accounts, Outbox& outbox, Recorder& recorder)
      : storages_(storages), accounts_(accounts), outbox_(outbox), recorder_(recorder) {}

  // Answers with the version. `claim` is the get that won the right to make the name, or 0.
  // With a claim, the answer has the value too. If that claim has passed to another caller meanwhile, the
  // first to put the name wins, and the other gets that value.
  void put(Call call, const std::string& name, Stored stored, proto::RequestId claim);
  void get(Call call, const std::string& name, GetOptions options);
  void remove(const std::string& name);
  // Ends the call's wait, or passes its right to make a name on to the next in line.
  void cancel(Call call);
  void forget(PeerId peer);

  // In order of name.
  [[nodiscard]] std::vector<Info> list() const;
  [[nodiscard]] std::size_t count() const { return state_.by_size.size(); }
  // In order of name, or if there are more than `most`, only so many of the largest.
  void visit(const BundleVisitor& visitor, std::size_t most) const;

  void save(Recorder& recorder) const;
  void restore(Restorer& restorer);

 private:
  struct Waiter {
    Call call;
    GetOptions options;
  };
  struct Entry {
    Stored stored;  // Has no bundle while the name is only waited for.
    std::uint64_t version = 0;
    LimitCharge charge;
    std::optional<Call> maker;
    std::list<Waiter> waiters;
  };
  using Entries = std::map<std::string, Entry>;

  struct OpenCall {
    Entries::iterator named;
    LimitCharge charge;
  };

  // Whether the put came too late, and has been answered with another maker's value.
  bool yields(Call call, const std::string& name, const Stored& stored, proto::RequestId claim);
  // Answers the waiters that can be, and drops the entry if nothing is left of it.
  void serve(Entries::iterator named);
  bool try_answer(Entries::iterator named, const Waiter& waiter);
  void set_value(Entries::iterator named, Stored stored);
  static void record(Recorder& recorder, const Entries::value_type& named);

  struct State {
    Entries entries;
    std::map<Call, OpenCall> open_calls;  // Waiters and makers.
    std::uint64_t last_version = 0;       // One counter for all names, so deletion forgets nothing.
    std::set<std::pair<std::uint64_t, std::string_view>> by_size;  // The names that have a value.
  };

  Storages& storages_;
  Accounts& accounts_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
