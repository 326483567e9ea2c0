#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include <tensorbus/bus.h>

// Each prints its result to standard output, or throws.
namespace tensorbus::cli {

enum class Format : std::uint8_t { table, json };

// checkpoint.cpp
// Checks the whole checkpoint before it connects.
void load(const std::function<Bus()>& connect, const std::string& name, const std::filesystem::path& source,
          Device device, const std::optional<std::string>& tag);
void save(Bus bus, const std::string& name, const std::filesystem::path& file);

// entry_commands.cpp
// `kind` is "value", "channel", "topic" or "service", or empty for any.
void list(Bus bus, std::string_view kind, Format format);
void show(Bus bus, const std::string& name, std::string_view kind, Format format);
void remove(Bus bus, const std::string& name, std::string_view kind);

// listing_commands.cpp
void show_value(Bus& bus, const std::string& name, Format format);
void stats(Bus bus, Format format);

// top.cpp
// On a terminal it goes on until q or a signal, unless there is a count. Elsewhere the count is 1 by default.
// JSON has a line for each view, and never takes the screen.
void top(Bus bus, std::chrono::milliseconds interval, std::optional<std::uint64_t> count, Format format);

// doctor.cpp
// False if something needs to change.
bool doctor(const std::function<Bus()>& connect);

}  // namespace tensorbus::cli
