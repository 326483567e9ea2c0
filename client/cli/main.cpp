#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include <CLI/CLI.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "client/cli/commands.h"

namespace tensorbus::cli {
namespace {

// A checkpoint is read through a mapping. Nothing else here can raise this signal.
extern "C" void report_unreadable_file(int /*signal*/) {
  constexpr std::string_view message =
      "\ntensorbus: a file shrank, or its disk failed, while it was being read\n";
  std::ignore = write(STDERR_FILENO, message.data(), message.size());
  _exit(EXIT_FAILURE);
}

// Nothing unless all of the text is a decimal number from `least` to `most`.
template <typename Number>
std::optional<Number> number_between(std::string_view text, Number least, Number most) {
  Number number{};
  const auto [stop, fault] = std::from_chars(text.begin(), text.end(), number);
  if (fault == std::errc() && stop == text.end() && number >= least && number <= most) return number;
  return std::nullopt;
}

// Spells the number anew for CLI11, which would read 010 as octal and 0x10 as hexadecimal.
template <typename Number>
auto as_decimal(Number least, Number most) {
  return [=](const std::string& given) {
    if (const auto number = number_between(given, least, most)) return fmt::format("{}", *number);
    throw CLI::ValidationError(
        fmt::format("{} is not a number from {} to {}", base::quote(given), least, most));
  };
}

std::optional<Device> device_named(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  constexpr std::string_view prefix = "cuda:";
  if (!name.starts_with(prefix)) return std::nullopt;
  const auto index = number_between<std::uint16_t>(name.substr(prefix.size()), 0, UINT16_MAX);
  return index ? std::optional(Device::cuda(*index)) : std::nullopt;
}

int run(int argc, char** argv) {
  std::optional<std::string> socket;
  std::string name;
  std::string kind;
  std::string path;
  std::string device = "cpu";
  std::optional<std::string> tag;
  bool as_json = false;
  double seconds = 1;
  std::optional<std::uint64_t> count;
  bool is_healthy = true;
  const auto bus = [&] { return socket ? connect(*socket) : connect(); };
  const auto format = [&] { return as_json ? Format::json : Format::table; };

  CLI::App app("Loads, saves and lists the values that a tensorbus broker keeps, and watches over it.",
               "tensorbus");
  app.set_version_flag("--version", "tensorbus " TENSORBUS_VERSION);
  app.add_option("--socket", socket,
                 "The broker [$TENSORBUS_SOCKET, else this user's default, started on demand]")
      ->type_name("PATH");
  app.require_subcommand(0, 1)->fallthrough();
  const auto command = [&](const char* word, const char* purpose, std::function<void()> action) {
    return app.add_subcommand(word, purpose)->callback(std::move(action));
  };
  const auto with_name = [&](CLI::App* target) {
    target->add_option("NAME", name, "The name on the bus")->required();
    return target;
  };
  const auto with_kind = [&](CLI::App* target) {
    target->add_option("--kind", kind, "Only what is of this kind")
        ->check(CLI::IsMember({"value", "channel", "topic", "service"}));
    return target;
  };
  const auto with_json = [&](CLI::App* target) { target->add_flag("--json", as_json, "Print JSON"); };

  CLI::App* const loading = with_name(command("load", "Put a safetensors checkpoint under a readonly name",
                                              [&] { load(bus, name, path, *device_named(device), tag); }));
  loading->add_option("FILE_OR_FOLDER", path, "A safetensors file, a sharded index, or a model's folder")
      ->required();
  loading->add_option("--device", device, "Where the tensors go: cpu, or a GPU such as cuda:0 [cpu]")
      ->check([](const std::string& given) {
        return device_named(given) ? "" : fmt::format("{} is not cpu, cuda or cuda:N", base::quote(given));
      })
      ->type_name("DEVICE");
  loading
      ->add_option("--tag", tag, "Whoever asks for the name with this tag then builds nothing [the file's]")
      ->type_name("TEXT");
  with_name(command("save", "Write a name to a safetensors file", [&] { save(bus(), name, path); }))
      ->add_option("FILE", path, "Replaced at one stroke")
      ->required();
  with_json(with_kind(
      command("ls", "List the values, channels, topics and services", [&] { list(bus(), kind, format()); })));
  with_json(with_kind(
      with_name(command("show", "Show a value's storages and their holders, or who has a queue open",
                        [&] { show(bus(), name, kind, format()); }))));
  with_kind(
      with_name(command("rm", "Delete a value, channel, topic or service. Whoever has its tensors keeps them",
                        [&] { remove(bus(), name, kind); })));
  with_json(command("stats", "Show the memory in use, and who holds it", [&] { stats(bus(), format()); }));
  CLI::App* const watching = command("top", "Watch the quota, the names, the channels and the clients", [&] {
    top(bus(), std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds)), count,
        format());
  });
  with_json(watching);
  watching->add_option("--interval", seconds, "Between two views [1]")
      ->transform(as_decimal(0.01, 3600.0))
      ->type_name("SECONDS");
  watching->add_option("--count", count, "Stop after so many views [1, or no end on a terminal]")
      ->transform(as_decimal(1, 1'000'000'000))
      ->type_name("N");
  command("doctor", "Check the socket, the limits, huge pages and CUDA, and say what to change",
          [&] { is_healthy = doctor(bus); });

  constexpr int exit_usage = 2;
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError(app.help() + "\nA command");
  } catch (const CLI::ParseError& stop) {
    return app.exit(stop) == 0 ? EXIT_SUCCESS : exit_usage;
  }
  if (std::fflush(stdout) != 0) throw base::system_failure("write the output");
  return is_healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace tensorbus::cli

int main(int argc, char** argv) try {
  std::ignore = std::signal(SIGBUS, tensorbus::cli::report_unreadable_file);
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
  return tensorbus::cli::run(argc, argv);
} catch (const std::exception& failure) {
  std::cerr << "tensorbus: " << failure.what() << '\n';
  return EXIT_FAILURE;
}
