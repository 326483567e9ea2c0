#include "daemon/server/metrics.h"

#include <atomic>
#include <cmath>
#include <future>

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <tensorbus/routes.h>

#include "base/errors.h"
#include "base/text.h"
#include "proto/bundle.h"

namespace tensorbus::server {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// The text format lets control characters through, and a scrape is often read in a terminal.
std::string escaped(std::string_view text) {
  const std::string quoted = base::quote(text);
  return quoted.substr(1, quoted.size() - 2);
}

class Families {
 public:
  void add(const std::string& name, const char* help, std::uint64_t value, Labels labels = {}) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    prometheus::ClientMetric& metric = new_metric(name, help, type, std::move(labels));
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  template <typename Memory>
  void add_memory(const Memory& memory, const std::string& device) {
    const Labels labels{{"device", device}};
    add("live_bytes", "The size of the storages that have been sent.", memory.live_bytes(), labels);
    add("reserved_bytes", "What counts against the quota.", memory.reserved_bytes(), labels);
    add("quota_bytes", "The quota.", memory.quota_bytes(), labels);
  }

  void add_route(const wire::RouteInfo& route) {
    const Labels labels{{"kind", std::string(to_string(static_cast<RouteKind>(route.kind())))},
                        {"name", escaped(route.name())}};
    add("queue_depth", "Values that wait in a channel or a service, or for a topic's slowest subscriber.",
        route.depth(), labels);
    add("queue_capacity", "The capacity of that queue.", route.capacity(), labels);
    add("sent_total", "Values sent to a channel or topic, or requests to a service.", route.sent(), labels);
    add("dropped_total", "Values that a topic's subscribers have missed.", route.dropped(), labels);
  }

  void add_service(const std::string& name, const core::CallTally& tally) {
    for (const auto& [outcome, count] : {std::pair{"answered", tally.answered},
                                         {"remote_error", tally.remote_errors},
                                         {"worker_lost", tally.workers_lost},
                                         {"cancelled", tally.cancelled}}) {
      add("calls_total", "Calls of a service that have ended.", count,
          {{"name", escaped(name)}, {"outcome", outcome}});
    }
    auto& [samples, sum, buckets] = new_metric("call_seconds", "From a request's sending to its answer.",
                                               MetricType::Histogram, {{"name", escaped(name)}})
                                        .histogram;
    sum = tally.total_seconds;
    const auto& bounds = core::CallTally::latency_bounds;
    for (std::size_t at = 0; const std::uint64_t count : tally.by_latency)
      buckets.push_back({samples += count, at < bounds.size() ? bounds.at(at++) : HUGE_VAL});
  }

  std::vector<MetricFamily> take() {
    std::vector<MetricFamily> families;
    families.reserve(by_name_.size());
    for (auto& [name, family] : by_name_) families.push_back(std::move(family));
    return families;
  }

 private:
  prometheus::ClientMetric& new_metric(const std::string& name, const char* help, MetricType type,
                                       Labels labels) {
    MetricFamily& family =
        by_name_.try_emplace(name, MetricFamily{"tensorbus_" + name, help, type, {}}).first->second;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }

  std::map<std::string, MetricFamily> by_name_;
};

std::vector<MetricFamily> families_of(const Readings& readings) {
  Families families;
  const wire::Stats& stats = readings.stats;
  families.add("clients", "Connected processes.", stats.clients());
  families.add("names", "Values kept under a name.", stats.names());
  families.add("storages", "Storages that have been sent.", stats.storages());
  families.add("segments", "Segments, which take a descriptor each.", stats.segments());
  families.add("tickets", "Tickets that can be redeemed.", stats.tickets());
  families.add("descriptor_limit", "The broker's limit on open files.", readings.activity.descriptor_limit());
  families.add("journal_bytes", "The size of the journal.", readings.journal_bytes);
  families.add("connections_total", "Connections and forks.", readings.connections);
  families.add("crashes_total", "Deaths of the broker, after which another went on.",
               readings.activity.crashes());
  families.add_memory(stats, "cpu");
  for (const wire::DeviceStats& device : stats.devices()) {
    const std::string uuid = proto::describe_device(proto::read_id(device.device()));
    families.add_memory(device, uuid);
    families.add("borrowed_bytes", "The size of borrowed storages.", device.borrowed_bytes(),
                 {{"device", uuid}});
  }
  // An earlier run's channel may still be there under the same name.
  std::map<std::pair<std::uint32_t, std::string>, const wire::RouteInfo*> newest;
  for (const wire::RouteInfo& route : readings.activity.routes()) {
    const wire::RouteInfo*& known = newest[{route.kind(), route.name()}];
    if (known == nullptr || known->serial() < route.serial()) known = &route;
  }
  for (const auto& [name, route] : newest) families.add_route(*route);
  for (const auto& [name, tally] : readings.services) families.add_service(name, tally);
  for (std::size_t kind = 0; kind < warning_names.size(); ++kind) {
    families.add("warnings_total", "Warnings, logged or not.", readings.troubles.at(kind),
                 {{"kind", warning_names.at(kind)}});
  }
  return families.take();
}

}  // namespace

class Metrics::Source : public prometheus::Collectable {
 public:
  Source(Post post, std::function<Readings()> read) : post_(std::move(post)), read_(std::move(read)) {}

  [[nodiscard]] std::vector<MetricFamily> Collect() const override {
    const auto task = std::make_shared<std::packaged_task<Readings()>>(read_);
    std::future<Readings> readings = task->get_future();
    post_([task] { (*task)(); });
    // A loop that has stopped never runs the task.
    while (readings.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
      if (closing) return {};
    }
    return families_of(readings.get());
  }

  std::atomic<bool> closing = false;

 private:
  Post post_;
  std::function<Readings()> read_;
};

struct Metrics::Parts {
  std::shared_ptr<Source> source;
  prometheus::Exposer exposer;
};

Metrics::Metrics(const std::string& address, Post post, std::function<Readings()> read) try
    : parts_(new Parts{std::make_shared<Source>(std::move(post), std::move(read)),
                       prometheus::Exposer(address)}) {
  parts_->exposer.RegisterCollectable(parts_->source);
} catch (const std::runtime_error&) {
  throw base::error(ErrorCode::unavailable,
                    "cannot serve metrics at {}: the port is taken, or the address is not this host's",
                    base::quote(address));
}

Metrics::~Metrics() { parts_->source->closing = true; }

int Metrics::port() const { return parts_->exposer.GetListeningPorts().at(0); }

}  // namespace tensorbus::server
