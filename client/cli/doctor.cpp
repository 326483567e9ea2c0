#include <unistd.h>

#include <array>
#include <fstream>

#include "base/errors.h"
#include "base/system_limits.h"
#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/terminal.h"
#include "proto/limits.h"

namespace tensorbus::cli {
namespace {

using base::describe_bytes;

enum class Verdict : std::uint8_t {
  ok,
  note,  // Worth knowing, but nothing is broken.
  problem,
};

struct Finding {
  Verdict verdict;
  std::string fact;
  std::string remedy{};
};

Finding check_quota(const Stats& stats) {
  const std::string fact = fmt::format("{} of {} are in use", describe_bytes(stats.reserved_bytes),
                                       describe_bytes(stats.quota_bytes));
  if (stats.reserved_bytes > stats.quota_bytes / 10 * 9)
    return {Verdict::problem, fact,
            "Free some (`tensorbus stats` shows who holds it), or raise tensorbusd --quota."};
  if (stats.quota_bytes > base::physical_memory_bytes()) {
    return {Verdict::problem,
            fmt::format("{}, but the host has only {}", fact, describe_bytes(base::physical_memory_bytes())),
            "Lower tensorbusd --quota, so that full is an error and not a kill."};
  }
  if (const std::uint64_t limit = base::cgroup_memory_limit(); limit < stats.quota_bytes) {
    return {Verdict::note, fmt::format("{}, and this cgroup is limited to {}", fact, describe_bytes(limit)),
            "A client here that allocates more is killed. Raise that limit, or lower tensorbusd --quota."};
  }
  return {Verdict::ok, fact};
}

Finding check_descriptors(const Stats& stats, const Activity& activity) {
  constexpr std::uint64_t ample = 4096;
  const std::uint64_t used = 2 * stats.clients + stats.segments;  // A client has a socket and a mark.
  const std::string fact =
      fmt::format("clients and segments take {} of the broker's {}", used, activity.descriptor_limit);
  const bool is_near = used > activity.descriptor_limit / 10 * 7;
  if (!is_near && activity.descriptor_limit >= ample) return {Verdict::ok, fact};
  return {
      is_near ? Verdict::problem : Verdict::note, fact,
      "Raise its hard limit on open files: LimitNOFILE in its unit, ulimits in a container, or ulimit -Hn."};
}

Finding check_mappings(const Stats& stats) {
  std::uint64_t limit = 0;
  if (!(std::ifstream("/proc/sys/vm/max_map_count") >> limit))
    return {Verdict::note, "vm.max_map_count cannot be read"};
  // A readonly segment is mapped twice.
  const std::string fact =
      fmt::format("all the segments take up to {} of a process's {}", 2 * stats.segments, limit);
  if (2 * stats.segments < limit / 2) return {Verdict::ok, fact};
  return {Verdict::problem, fact, "Raise it: sysctl vm.max_map_count=1048576."};
}

Finding check_crashes(const Activity& activity) {
  if (activity.crashes == 0) return {Verdict::ok, "none"};
  return {Verdict::note,
          fmt::format("the broker has crashed {} time{}, and lost nothing", activity.crashes,
                      activity.crashes == 1 ? "" : "s"),
          "Its log says why. To upgrade it without a loss, send SIGHUP."};
}

std::uint64_t huge_shared_kib() {
  std::ifstream usage("/proc/self/smaps_rollup");
  std::uint64_t kib = 0;
  for (std::string word; usage >> word;) {
    if (word == "ShmemPmdMapped:") usage >> kib;
  }
  return kib;
}

Finding check_huge_pages(Bus& bus) {
  const Tensor probe = bus.empty({proto::piece_bytes}, DType::uint8);
  *probe.data<std::uint8_t>() = 1;
  if (huge_shared_kib() > 0) return {Verdict::ok, "new memory gets them"};
  return {Verdict::note, "new memory gets none, so large tensors are about twice as slow to make",
          "They need Linux 6.1, memory that is not fragmented, and anything but `deny` in "
          "/sys/kernel/mm/transparent_hugepage/shmem_enabled."};
}

Finding check_cuda(Bus& bus) try {
  const Tensor probe = bus.zeros({1}, DType::uint8, Device::cuda());
  return {Verdict::ok, "memory on cuda:0 can be shared: " + probe.storage().device_uuid().value_or("")};
} catch (const Error& failure) {
  if (failure.code() != ErrorCode::unavailable) throw;
  if (access("/dev/nvidiactl", F_OK) != 0)
    return {Verdict::note, failure.what(), "Only cuda tensors need a GPU. A container gets one with --gpus."};
  return {
      Verdict::problem, failure.what(),
      "This host has a GPU. Check nvidia-smi, $CUDA_VISIBLE_DEVICES, and that libcuda.so.1 can be loaded."};
}

std::string remedy_for_socket(const Error& failure) {
  switch (failure.code()) {
    case ErrorCode::permission_denied:
      return "Run as the broker's user, or join the group that tensorbusd --group names.";
    case ErrorCode::timeout:
      return "See whether the broker is stopped or frozen, and send it SIGCONT.";
    default:
      return "Check --socket and $TENSORBUS_SOCKET, that the broker runs, and that a container mounts the "
             "socket's folder.";
  }
}

}  // namespace

bool doctor(const std::function<Bus()>& connect) {
  std::vector<Row> rows;
  bool is_healthy = true;
  const auto report = [&](const char* subject, const std::function<Finding()>& check) {
    Finding finding{Verdict::problem, ""};
    try {
      finding = check();
    } catch (const Error& failure) {
      finding.fact = failure.what();
    }
    constexpr std::array words{"ok", "note", "PROBLEM"};
    rows.push_back({words.at(static_cast<std::size_t>(finding.verdict)), subject, finding.fact});
    if (!finding.remedy.empty()) rows.push_back({"", "", finding.remedy});
    is_healthy = is_healthy && finding.verdict != Verdict::problem;
  };

  std::optional<Bus> bus;
  report("socket", [&]() -> Finding {
    try {
      bus = connect();
      return {Verdict::ok, "a broker answers at " + printable(bus->socket_path().native())};
    } catch (const Error& failure) {
      return {Verdict::problem, failure.what(), remedy_for_socket(failure)};
    }
  });
  if (bus) {
    report("quota", [&] { return check_quota(bus->stats()); });
    report("descriptors", [&] { return check_descriptors(bus->stats(), bus->activity()); });
    report("mappings", [&] { return check_mappings(bus->stats()); });
    report("crashes", [&] { return check_crashes(bus->activity()); });
    report("huge pages", [&] { return check_huge_pages(*bus); });
    report("CUDA", [&] { return check_cuda(*bus); });
  }
  print_table(rows);
  return is_healthy;
}

}  // namespace tensorbus::cli
