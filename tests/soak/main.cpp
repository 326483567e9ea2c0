// Usage: soak CLIENT_KILLS BROKER_KILLS SEED [PYTHON CLIENT_SCRIPT]
// Kills and stops clients at random, and kills and upgrades the broker as often as each other. With the last
// two arguments, a quarter of the clients are Python's.
#include <algorithm>
#include <csignal>
#include <iostream>
#include <numeric>
#include <random>
#include <thread>

#include "base/system_limits.h"
#include "base/text.h"
#include "proto/limits.h"
#include "tests/soak/board.h"
#include "tests/soak/client.h"
#include "tests/support/broker.h"
#include "tests/support/proc.h"

namespace tensorbus::soak {
namespace {

using namespace std::literals;
using Clock = std::chrono::steady_clock;
using testing::Child;
using testing::Process;

class Tormentor {
 public:
  Tormentor(std::uint32_t seed, std::vector<std::string> python) : random_(seed), python_(std::move(python)) {
    broker_.make_current();
  }

  void run(int client_kills, int broker_kills) {
    for (const pid_t pid : {broker_.pid(), broker_.keeper().pid()}) testing::await_rest(pid);
    const Footprint at_start = footprint();
    const Clock::time_point start = Clock::now();
    for (std::size_t slot = 0; slot < client_count; ++slot) start_client(slot);
    call_the_roll();
    int broker_events = 0;
    for (int kill = 1; kill <= client_kills; ++kill) {
      torment_clients();
      for (; broker_events < 2 * broker_kills * kill / client_kills; ++broker_events)
        restart_broker(broker_events % 2 == 0);
      if (kill % 2500 == 0) check_memory_at_rest(client_count);
    }
    check_memory_at_rest(client_count);
    clear_up();
    await("memory and descriptors to come back", [&] { return footprint().counts == at_start.counts; });

    fmt::print(
        "{} client kills ({} of Python), {} stops, {} broker kills and {} upgrades in {} s, over {} steps.\n",
        client_kills, python_kills_, stops_, bus_.activity().crashes, broker_events / 2,
        (Clock::now() - start) / 1s,
        std::accumulate(board_.steps.begin(), board_.steps.end(), std::int64_t{0}));
    fmt::print(
        "No wrong byte or hang, and no name, ticket or value lost, repeated or reordered, with {} in the "
        "ledger.\n"
        "As at the start: no shared memory, {} descriptors in the broker, {} in its keeper.\n",
        std::accumulate(received_.begin(), received_.end(), std::int64_t{0}), at_start.counts[0],
        at_start.counts[1]);
    fmt::print("Every call ended, {} in an answer and {} with a lost worker, and all {} tasks were done.\n",
               board_.answers.load(), board_.lost_workers.load(), tasks_sent_);
    const Footprint at_end = footprint();
    fmt::print("Private memory went from {} to {} in the broker, and from {} to {} in its keeper.\n",
               base::describe_bytes(at_start.broker_heap), base::describe_bytes(at_end.broker_heap),
               base::describe_bytes(at_start.keeper_heap), base::describe_bytes(at_end.keeper_heap));
  }

 private:
  struct Footprint {
    std::array<std::uint64_t, 8> counts;
    std::uint64_t broker_heap;
    std::uint64_t keeper_heap;
  };

  Footprint footprint() {
    const Stats stats = bus_.stats();
    const pid_t keeper = broker_.keeper().pid();
    return {{testing::open_descriptors(broker_.pid()), testing::open_descriptors(keeper),
             testing::segment_memory_bytes(keeper), stats.clients, stats.storages, stats.segments,
             stats.tickets, stats.reserved_bytes},
            testing::private_memory_bytes(broker_.pid()),
            testing::private_memory_bytes(keeper)};
  }

  [[nodiscard]] bool is_python(std::size_t slot) const { return !python_.empty() && slot % 4 == 0; }

  void start_client(std::size_t slot) {
    const std::vector<std::string> words{folder_ / "board", std::to_string(slot),
                                         std::to_string(random_() / 2)};
    if (is_python(slot)) {
      std::vector<std::string> command = python_;
      command.insert(command.end(), words.begin(), words.end());
      clients_.at(slot) = std::make_shared<Process>(command);
      return;
    }
    const auto child = std::make_shared<Child>(Child::spawn(run_client));
    for (const std::string& word : words) child->say(word);
    clients_.at(slot) = child;
  }

  void torment_clients() {
    std::this_thread::sleep_for(1us * (random_() % 10'000));
    clients_.at(random_() % client_count)->resume();
    if (random_() % 8 == 0) {
      clients_.at(random_() % client_count)->stop();
      ++stops_;
    }
    if (random_() % 2 == 0) tasks_.send(make_whole(bus_, tasks_sent_++, 2));
    // Python takes long to start, and is to die at work.
    std::size_t slot = random_() % client_count;
    while (is_python(slot) && board_.steps.at(slot) < steps_at_start_.at(slot) + 100)
      slot = random_() % client_count;
    python_kills_ += is_python(slot) ? 1 : 0;
    if (clients_.at(slot)->end(SIGKILL) != 128 + SIGKILL)
      throw std::runtime_error("a client had ended by itself");
    bus_.stats();  // Its last put must not land after its successor's first.
    read_ledger();
    // It may have died between a send and its note of that.
    board_.last_sent.at(slot) = received_.at(slot);
    steps_at_start_.at(slot) = board_.steps.at(slot);
    start_client(slot);
  }

  void restart_broker(bool by_crash) {
    by_crash ? broker_.crash() : broker_.upgrade();
    for (std::size_t slot = 0; slot < client_count; ++slot) {
      const std::int64_t least = board_.last_put.at(slot);
      if (least > 0 && check_whole(bus_.get(std::to_string(slot))) < least)
        throw std::runtime_error("a name has gone back");
    }
    // A stopped client sometimes sleeps through the next one too.
    if (random_() % 4 != 0) call_the_roll();
  }

  // Every value whose send has returned must be there, once and in its sender's order.
  void read_ledger() {
    const std::vector<std::int64_t> returned(board_.last_sent.begin(), board_.last_sent.end());
    // The clients may fill it as fast as it is read.
    const std::vector<RouteInfo> routes = bus_.activity().routes;
    for (std::uint64_t left = std::ranges::find(routes, "ledger"sv, &RouteInfo::name)->depth; left > 0;) {
      for (const Value& entry : ledger_.recv_many(left, no_wait)) {
        if (check_whole(entry.at(1)) != ++received_.at(static_cast<std::size_t>(entry.at(0).integer())))
          throw std::runtime_error("a value is out of turn");
        --left;
      }
    }
    if (!std::ranges::equal(returned, received_, std::less_equal<>()))
      throw std::runtime_error("a value is lost");
  }

  void check_memory_at_rest(std::uint64_t producers) {
    board_.resting = 1;
    for (const auto& client : clients_) {
      if (client) client->resume();
    }
    await("every call to end, and every task to be done", [&] {
      const auto is_zero = [](const Board::Word& count) { return count == 0; };
      return std::ranges::all_of(board_.open_calls, is_zero) &&
             std::none_of(board_.tasks_done.begin(), board_.tasks_done.begin() + tasks_sent_, is_zero);
    });
    await("memory to follow the live bytes", [&] {
      read_ledger();
      const Stats stats = bus_.stats();
      // A storage may reach into a further page at either end.
      const std::uint64_t live = stats.live_bytes + 2 * stats.storages * base::page_bytes();
      return std::max(stats.reserved_bytes, testing::segment_memory_bytes(broker_.keeper().pid())) <=
             2 * live + producers * proto::piece_bytes;
    });
    board_.resting = 0;
  }

  void call_the_roll() {
    for (const auto& client : clients_) client->resume();
    const std::vector<std::int64_t> before(board_.steps.begin(), board_.steps.end());
    await("every client to go on", [&] { return std::ranges::equal(before, board_.steps, std::less<>()); });
  }

  void clear_up() {
    clients_ = {};
    std::ranges::fill(board_.open_calls, 0);
    await("the clients' children to end", [&] { return bus_.activity().clients.size() == 1; });
    check_memory_at_rest(0);
    for (const NameInfo& info : bus_.names()) bus_.delete_name(info.name);
    const Channel exists = bus_.channel("jobs");
    bus_.delete_channel("jobs");
    bus_.delete_channel("tasks");
  }

  void await(std::string_view what, const std::function<bool()>& condition) {
    for (const Clock::time_point deadline = Clock::now() + 60s;; std::this_thread::sleep_for(2ms)) {
      if (board_.faults > 0) throw std::runtime_error("a client found a fault");
      if (const std::string log = broker_.log(); !log.empty())
        throw std::runtime_error("the broker said: " + log);
      if (condition()) return;
      if (Clock::now() > deadline) throw std::runtime_error(fmt::format("gave up waiting for {}", what));
    }
  }

  std::mt19937 random_;
  std::vector<std::string> python_;
  testing::TempFolder folder_;
  Board& board_ = Board::at(folder_ / "board");
  testing::Broker broker_;
  Bus bus_ = broker_.connect();
  Channel ledger_ = bus_.channel("ledger", 1024);
  Channel tasks_ = bus_.channel("tasks", most_tasks);
  std::int64_t tasks_sent_ = 0;
  std::array<std::int64_t, client_count> received_{};
  std::array<std::shared_ptr<Process>, client_count> clients_;
  std::array<std::int64_t, client_count> steps_at_start_{};
  int python_kills_ = 0;
  int stops_ = 0;
};

}  // namespace
}  // namespace tensorbus::soak

int main(int argc, char** argv) try {
  if (const auto status = tensorbus::testing::Child::run_if_spawned(argc, argv)) return *status;
  if (argc != 4 && argc != 6)
    throw std::runtime_error("it takes CLIENT_KILLS BROKER_KILLS SEED [PYTHON CLIENT_SCRIPT]");
  tensorbus::soak::Tormentor(static_cast<std::uint32_t>(std::stoul(argv[3])), {argv + 4, argv + argc})
      .run(std::stoi(argv[1]), std::stoi(argv[2]));
} catch (const std::exception& failure) {
  std::cerr << "soak: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
