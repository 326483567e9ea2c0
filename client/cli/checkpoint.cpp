#include <fmt/format.h>

#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/terminal.h"

namespace tensorbus::cli {
namespace {

namespace fs = std::filesystem;

template <typename Action>
FileReport with_progress_bar(const Action& action) {
  ProgressBar progress;
  return action(std::bind_front(&ProgressBar::update, &progress));
}

std::string describe(const FileReport& report) {
  return fmt::format("{} tensor{}, {}, version {}", report.tensors, report.tensors == 1 ? "" : "s",
                     base::describe_bytes(report.bytes), report.version);
}

// transformers would apply it on top of the model.
void mention_adapter_beside(const fs::path& file) {
  const fs::path config = file.parent_path() / "adapter_config.json";
  if (exists(config) && !file.filename().native().starts_with("adapter_model"))
    fmt::print("  without the adapter of {}\n", printable(config.native()));
}

}  // namespace

void load(const std::function<Bus()>& connect, const std::string& name, const fs::path& source, Device device,
          const std::optional<std::string>& tag) {
  const WeightsFile weights(source);
  const FileReport report = with_progress_bar([&](const OnProgress& on_progress) {
    return connect().load(name, weights, {device, tag, on_progress});
  });
  for (const std::string& warning : report.warnings) fmt::print(stderr, "tensorbus: {}\n", warning);
  fmt::print("loaded {}: {}\n", printable(name), describe(report));
  for (const fs::path& file : report.files) fmt::print("  from {}\n", printable(file.native()));
  if (report.files.front() != source) mention_adapter_beside(report.files.front());
}

void save(Bus bus, const std::string& name, const fs::path& file) {
  const FileReport report =
      with_progress_bar([&](const OnProgress& on_progress) { return bus.save(name, file, on_progress); });
  fmt::print("saved {}: {}\n", printable(file.native()), describe(report));
}

}  // namespace tensorbus::cli
