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

  // For memory that others may be waiting for.
  void add_bytes(std::uint64_t bytes) { bytes_ += bytes; }

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }
  [[nodiscard]] int count() const { return request_.release().count_size(); }
  [[nodiscard]] const wire::Request& request() const { return request_; }
  void clear() {
    request_.mutable_release()->Clear();
    bytes_ = 0;
  }

 private:
  wire::Request request_;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorbus::detail
