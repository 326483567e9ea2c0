#pragma once

#include <cstdint>

#include "proto/ids.h"
#include "proto/tensorbus.pb.h"

namespace tensorbus::detail {

// The holds that this process has done with, and has yet to give back. They ride with the next request.
class Releases {
 public:
  void add(proto::StorageId id, std::uint64_t holds) {
    wire::Release& release = *request_.mutable_release();
    release.add_id_high(id.high);
    release.add_id_low(id.low);
    release.add_count(holds);
  }

  [[nodiscard]] int count() const { return request_.release().count_size(); }
  [[nodiscard]] const wire::Request& request() const { return request_; }
  void clear() { request_.mutable_release()->Clear(); }

 private:
  wire::Request request_;
};

}  // namespace tensorbus::detail
