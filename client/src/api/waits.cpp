#include <sys/epoll.h>

#include <tensorbus/waits.h>

#include "client/src/api/bus_state.h"
#include "client/src/link/interrupts.h"

namespace tensorbus {

struct detail::PollerState {
  void watch(int operation, int descriptor) const {
    epoll_event interest{EPOLLIN, {}};
    if (epoll_ctl(epoll.get(), operation, descriptor, &interest) != 0 && operation == EPOLL_CTL_ADD)
      throw base::system_failure("watch a descriptor");
  }

  const std::shared_ptr<Connection> connection;
  const std::shared_ptr<ReadyList> ready = std::make_shared<ReadyList>();
  const base::Fd epoll{epoll_create1(EPOLL_CLOEXEC)};
  int socket = -1;
};

struct detail::PendingState {
  const std::shared_ptr<Connection> connection;
  const std::uint64_t forks;
  bool waits;
  ParkedCall parked;
};

using detail::Lock;
using detail::ParkedCall;

void set_interrupt_check(bool (*check)()) { detail::Interrupts::check = check; }

// The loop's own thread reads the socket, which saves each reply a wake-up of the housekeeper.
Poller::Poller(const Bus& bus) : state_(new detail::PollerState{detail::BusState::of(bus).connection}) {
  if (!state_->epoll) throw base::system_failure("make an epoll descriptor");
  detail::Link& link = state_->connection->link();
  const detail::CallLock lock(link);
  state_->socket = link.transport().interest().fd;
  state_->watch(EPOLL_CTL_ADD, state_->ready->flag.descriptor());
  if (state_->socket >= 0) state_->watch(EPOLL_CTL_ADD, state_->socket);
  link.add_ready_list(state_->ready);
}

int Poller::native_handle() const { return state_->epoll.get(); }

bool Poller::serves(const Bus& bus) const {
  return detail::BusState::of(bus).connection == state_->connection;
}

bool Poller::has_output() const {
  detail::Link& link = state_->connection->link();
  const Lock lock(link.mutex());
  return !link.is_lost() && link.transport().has_backlog();
}

Poller::Woken Poller::take() {
  detail::Link& link = state_->connection->link();
  detail::ReadyList& ready = *state_->ready;
  const Lock lock(link.mutex());
  ready.is_being_taken = true;
  link.read_events();
  link.do_loops_chores();
  ready.is_being_taken = false;
  ready.flag.clear();
  if (link.is_lost()) state_->watch(EPOLL_CTL_DEL, std::exchange(state_->socket, -1));
  return {std::exchange(ready.tokens, {}), std::exchange(ready.has_all, false)};
}

Pending::Scope::Scope(Pending& pending) {
  ParkedCall& parked = pending.state_->parked;
  parked.has_resumed = parked.will_be_woken = false;
  ParkedCall::of_this_thread() = &parked;
}

Pending::Scope::~Scope() { ParkedCall::of_this_thread() = nullptr; }

Pending::Pending(Poller& poller, std::uint64_t token, bool waits)
    : state_(new detail::PendingState{poller.state_->connection,
                                      poller.state_->connection->link().forks(),
                                      waits,
                                      {[ready = poller.state_->ready, token] { ready->add(token); }}}) {}

Pending::~Pending() { cancel(); }

Timeout Pending::timeout() const { return state_->waits ? forever : no_wait; }

bool Pending::is_parked() const { return state_->parked.will_be_woken; }

void Pending::end_wait() {
  detail::Link& link = state_->connection->link();
  const Lock lock(link.mutex());
  if (std::exchange(state_->waits, false) && state_->parked.id != 0 && state_->forks == link.forks())
    link.calls().cancel(state_->parked.id);
}

void Pending::cancel() {
  if (state_->parked.id == 0) return;
  detail::Link& link = state_->connection->link();
  const Lock lock(link.mutex());
  if (state_->forks == link.forks()) link.give_up(state_->parked);
  state_->parked.id = 0;
}

void Pending::ping() {
  detail::Wait wait(no_wait, [] { return false; });
  wire::Request request;
  request.mutable_ping();
  const Scope scope(*this);
  const detail::CallLock lock(state_->connection->link());
  state_->connection->link().call(request, wait);
}

}  // namespace tensorbus
