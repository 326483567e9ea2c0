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

// listing_commands.cpp
void list(Bus bus, Format format);
void show(Bus bus, const std::string& name, Format format);
void stats(Bus bus, Format format);

// top.cpp
// On a terminal it goes on until q or a signal, unless there is a count. Elsewhere the count is 1 by default.
void top(Bus bus, std::chrono::milliseconds interval, std::optional<std::uint64_t> count);

// doctor.cpp
// False if something needs to change.
bool doctor(const std::function<Bus()>& connect);

}  // namespace tensorbus::cli
