#pragma once

#include <limits>
#include <set>
#include <string>

#include "daemon/store/inheritance.h"

namespace tensorbus::store {

// The process that keeps copies of the broker's descriptors, and passes them to the next broker: systemd, or
// a keeper. This speaks the protocol of sd_notify itself, since that call opens a socket each time, and so
// could not drop a descriptor when the broker has run out of them.
class Store {
 public:
  // The keeper, if the inheritance has a link to one. Otherwise $NOTIFY_SOCKET.
  explicit Store(Inheritance& inheritance);

  // It is safe from a crash once this returns. Does nothing if the name is there. Throws Error.
  void keep(const std::string& name, const base::Fd& file);
  void drop(const std::string& name);
  void report_ready();

  // For an upgrade. Null under systemd.
  [[nodiscard]] const base::Fd* keeper() const { return is_systemd_ ? nullptr : &link_; }

 private:
  [[nodiscard]] bool tell(const std::string& message, const base::Fd* file = nullptr) const;

  base::Fd link_;
  bool is_systemd_;
  std::set<std::string> names_;
  std::size_t name_bytes_ = 0;
};

// Tells systemd that the service is ready, if it has asked to be told.
void report_ready_to_systemd();

}  // namespace tensorbus::store
