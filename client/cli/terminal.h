#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tensorbus::cli {

// The text itself if that is harmless and unambiguous in a table. Otherwise quoted, with escapes.
std::string printable(std::string_view text);

using Row = std::vector<std::string>;

// One line for each row, with the columns lined up.
std::vector<std::string> line_up(const std::vector<Row>& rows);
// To standard output.
void print_table(const std::vector<Row>& rows);

// A bar on standard error, if that is a terminal. It is wiped at the end.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void update(std::uint64_t done_bytes, std::uint64_t total_bytes);

 private:
  bool enabled_;
  int shown_percent_ = -1;
};

}  // namespace tensorbus::cli
