#pragma once

#include <fcntl.h>
#include <sys/eventfd.h>

#include "base/errors.h"
#include "base/fd.h"

namespace tensorbus::detail {

// A flag that poll can wait for. The connection's lock guards it.
class EventFlag {
 public:
  EventFlag() : file_(make()) {}

  [[nodiscard]] int descriptor() const { return file_.get(); }

  void raise() {
    if (!std::exchange(raised_, true)) eventfd_write(file_.get(), 1);
  }

  void clear() {
    eventfd_t ignored = 0;
    if (std::exchange(raised_, false)) eventfd_read(file_.get(), &ignored);
  }

  // After a fork: a flag of this process's own, cleared, under the same number.
  void detach_from_parent() {
    if (dup3(make().get(), file_.get(), O_CLOEXEC) < 0) throw base::system_failure("replace an eventfd");
    raised_ = false;
  }

 private:
  static base::Fd make() {
    base::Fd file(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!file) throw base::system_failure("make an eventfd");
    return file;
  }

  base::Fd file_;
  bool raised_ = false;
};

}  // namespace tensorbus::detail
