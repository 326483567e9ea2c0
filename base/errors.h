#pragma once

#include <cerrno>
#include <filesystem>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <tensorbus/error.h>

namespace tensorbus::base {

// Users' text goes into a message through quote().
template <typename... Args>
Error error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return error(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

// "cannot <action>: <the system's reason>", under the code that fits the reason.
Error system_failure(std::string_view action, int number = errno);

// The same for what errno says about a file.
Error file_failure(std::string_view action, const std::filesystem::path& path);

}  // namespace tensorbus::base
