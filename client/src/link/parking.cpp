// How a Link serves the calls that no thread waits for.
#include "base/errors.h"
#include "client/src/link/link.h"

namespace tensorbus::detail {

Error would_block() { return {ErrorCode::would_block, "the call would wait for the broker"}; }

wire::Reply Link::resume_or_park(ParkedCall& parked, wire::Request& request, proto::HandleId source) {
  if (parked.id != 0 && calls_.is_over(parked.id) && parked.body == request.body_case()) {
    request.set_id(std::exchange(parked.id, 0));
    parked.has_resumed = true;
    if (parked.source != 0) owner_.let_go_of_handle(parked.source);
    return take_reply(request.id());
  }
  if (source != 0 && calls_.has_abandoned(source)) park_behind_the_rest(parked);
  park(parked, request, source);
}

// A sync is put off as long as any call, so its reply comes after theirs.
void Link::park_behind_the_rest(ParkedCall& parked) {
  wire::Request request;
  request.mutable_sync();
  park(parked, request, 0);
}

void Link::park(ParkedCall& parked, wire::Request& request, proto::HandleId source) {
  throw_if_lost();
  parked.will_be_woken = true;
  if (parked.id != 0 && !calls_.is_over(parked.id)) throw would_block();
  give_up(parked);
  calls_.start(request, parked.wake);
  parked.id = request.id();
  parked.body = request.body_case();
  parked.source = source;
  if (source != 0) owner_.keep_handle(source);
  post(request);
  throw would_block();
}

void Link::await_output(ParkedCall& parked) {
  write_queued();
  if (!lost_ && transport_->has_backlog()) park_behind_the_rest(parked);
}

void Link::give_up(ParkedCall& parked) {
  const proto::RequestId id = std::exchange(parked.id, 0);
  if (id == 0) return;
  give_up(id, {parked.source});
  if (parked.source != 0) owner_.let_go_of_handle(parked.source);
}

void Link::add_ready_list(const std::shared_ptr<ReadyList>& list) {
  std::erase_if(ready_lists_, [](const auto& known) { return known.expired(); });
  ready_lists_.push_back(list);
}

void Link::leave_to_a_loop(std::function<void()> chore) {
  loops_chores_.push_back(std::move(chore));
  note_chore();
  for (const std::weak_ptr<ReadyList>& known : ready_lists_) {
    if (const auto list = known.lock()) list->wake();
  }
}

void Link::do_loops_chores() {
  for (const std::function<void()>& chore : std::exchange(loops_chores_, {})) chore();
}

void Link::wake_parked_calls() {
  for (const std::weak_ptr<ReadyList>& known : ready_lists_) {
    if (const auto list = known.lock()) list->add_all();
  }
}

}  // namespace tensorbus::detail
