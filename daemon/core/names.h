#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/core/storages.h"

namespace tensorbus::core {

// What a name stands for.
struct Stored {
  SharedBundle bundle;
  bool readonly = false;
  std::optional<std::string> tag;
  bool evictable = false;
  std::string cache{};  // The core only keeps it.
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
    Time last_used;
  };

  // A get that won the right to make a name.
  struct Claim {
    proto::RequestId request = 0;
    std::uint64_t newer_than = 0;
  };

  Names(Storages& storages, Accounts& accounts, Outbox& outbox, Recorder& recorder)
      : storages_(storages), accounts_(accounts), outbox_(outbox), recorder_(recorder) {}

  // Answers with the version. With a claim, the answer has the value too. If somebody has meanwhile put a
  // value that the claim's get would have taken, that one stays, and is the answer.
  void put(Call call, const std::string& name, Stored stored, Claim claim, Time now);
  void get(Call call, const std::string& name, GetOptions options, Time now);
  // An evicted name can be removed too.
  void remove(const std::string& name);
  // Drops an evictable name's value. Its tag and cache are remembered, for whoever puts it next.
  void evict(const std::string& name);
  // A readonly name has been used until a peer lets go of its storages. Call it after each batch of requests.
  void advance(Time now);
  // Ends the call's wait, or passes its right to make a name on to the next in line.
  void cancel(Call call);
  void forget(PeerId peer);

  // In order of name.
  [[nodiscard]] std::vector<Info> list() const;
  // It finds an evicted name too, which has no bundle.
  [[nodiscard]] std::optional<Info> find(const std::string& name) const;
  // The longest unused first.
  [[nodiscard]] std::vector<Info> evictable_by_last_use() const;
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
    Stored stored;  // With no bundle, the name is only waited for, or if `evictable` has been evicted.
    std::uint64_t version = 0;
    Time last_used{};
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
  bool yields(Call call, const std::string& name, const Stored& stored, Claim claim);
  // Answers the waiters that can be, and drops the entry if nothing is left of it.
  void serve(Entries::iterator named);
  bool try_answer(Entries::iterator named, const Waiter& waiter);
  void set_value(Entries::iterator named, Stored stored, Time last_used);
  void note_use(Entries::iterator named, Time now);
  // Adds the entry to the indexes in which it belongs, or takes it out of them.
  void index(const Entries::value_type& named, bool is_added);
  static Info info_of(const Entries::value_type& named);
  static void record(Recorder& recorder, const Entries::value_type& named);

  struct State {
    Entries entries;
    std::map<Call, OpenCall> open_calls;  // Waiters and makers.
    std::uint64_t last_version = 0;       // One counter for all names, so deletion forgets nothing.
    std::set<std::pair<std::uint64_t, std::string_view>> by_size;  // The names that have a value.
    std::set<std::pair<SegmentId, std::string_view>> by_segment;   // The readonly ones.
    std::set<std::pair<Time, std::string_view>> evictable;         // By last use.
    std::set<std::pair<Time, std::string_view>> evicted;
  };

  Storages& storages_;
  Accounts& accounts_;
  Outbox& outbox_;
  Recorder& recorder_;
  State state_;
};

}  // namespace tensorbus::core
