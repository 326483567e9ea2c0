#include "base/errors.h"
#include "base/text.h"

#include <system_error>

namespace tensorbus::base {
namespace {

ErrorCode code_for(int number) {
  switch (number) {
    case ENOMEM:
      return ErrorCode::out_of_memory;
    case EACCES:
    case EPERM:
      return ErrorCode::permission_denied;
    default:
      return ErrorCode::unavailable;
  }
}

}  // namespace

Error system_failure(std::string_view action, int number) {
  return error(code_for(number), "cannot {}: {}", action, std::generic_category().message(number));
}

Error file_failure(std::string_view action, const std::filesystem::path& path) {
  const int number = errno;
  return system_failure(fmt::format("{} {}", action, quote(path.native())), number);
}

}  // namespace tensorbus::base
