#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>

#include "base/checked_fd.h"
#include "base/errors.h"

namespace tensorbus::detail {

// A flag that poll can wait for. It is not thread-safe.
class EventFlag {
 public:
  EventFlag() : file_(make()) {}

  // -1 if the program has closed it.
  [[nodiscard]] int descriptor() const { return file_.get(); }

  void raise() {
    if (!std::exchange(raised_, true)) eventfd_write(file_.get(), 1);
  }

  void clear() {
    eventfd_t ignored = 0;
    if (std::exchange(raised_, false)) eventfd_read(file_.get(), &ignored);
  }

  // Gives the child a cleared flag of its own, under the same number. If that throws, the flag does nothing
  // from then on, and so cannot wake the parent.
  void after_fork_in_child() {
    raised_ = false;
    base::Fd inherited = file_.take();
    if (!inherited) return;
    if (dup3(make().get(), inherited.get(), O_CLOEXEC) < 0) throw base::system_failure("replace an eventfd");
    file_ = base::CheckedFd(std::move(inherited));
  }

 private:
  static base::Fd make() {
    base::Fd file(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!file) throw base::system_failure("make an eventfd");
    return file;
  }

  base::CheckedFd file_;
  bool raised_ = false;
};

}  // namespace tensorbus::detail
