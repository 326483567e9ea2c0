#include "client/cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/text.h"

namespace tensorbus::cli {
namespace {

constexpr const char* wipe_line = "\r\033[K";

// fmt pads to a width in terminal cells, so the padding that it adds tells the width of the text.
std::size_t cells_in(std::string_view text) {
  const std::size_t ample = 2 * text.size();
  return ample - (fmt::formatted_size("{:{}}", text, ample) - text.size());
}

}  // namespace

std::string printable(std::string_view text) {
  const std::string quoted = base::quote(text);
  const bool is_plain =
      !text.empty() && quoted.size() == text.size() + 2 && text.find(' ') == std::string::npos;
  return is_plain ? std::string(text) : quoted;
}

std::vector<std::string> line_up(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], cells_in(row[column]));
    }
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += fmt::format("{:{}}  ", row[column], widths[column]);
    }
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
  }
  return lines;
}

void print_table(const std::vector<Row>& rows) {
  for (const std::string& line : line_up(rows)) fmt::print("{}\n", line);
}

ProgressBar::ProgressBar() : enabled_(isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (shown_percent_ >= 0) std::ignore = std::fputs(wipe_line, stderr);
}

void ProgressBar::update(std::uint64_t done_bytes, std::uint64_t total_bytes) {
  constexpr int cells = 30;
  const auto percent = static_cast<int>(100 * done_bytes / std::max<std::uint64_t>(total_bytes, 1));
  if (!enabled_ || std::exchange(shown_percent_, percent) == percent) return;
  fmt::print(stderr, "{}[{:{}}] {:3}% of {}", wipe_line,
             std::string(static_cast<std::size_t>(percent * cells / 100), '#'), cells, percent,
             base::describe_bytes(total_bytes));
}

}  // namespace tensorbus::cli
