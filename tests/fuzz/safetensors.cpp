#include "client/cli/safetensors.h"

#include <sys/mman.h>

#include "daemon/restart/whole_file.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {

void try_input(std::string_view input) {
  const proto::Fd file(memfd_create("input", 0));
  restart::write_at(file, 0, input);
  cli::Checkpoint checkpoint;
  try {
    checkpoint = cli::read_safetensors(fmt::format("/proc/self/fd/{}", file.get()));
  } catch (const Error&) {
    return;
  }
  std::string data;
  for (const auto& [key, value] : checkpoint.tensors) {
    const Tensor& tensor = value.tensor();
    require(tensor.size_bytes() <= input.size(), "a tensor lies in its file");
    data.resize(data.size() + tensor.size_bytes());
    tensor.copy_to(data.data() + data.size() - tensor.size_bytes());
  }
  require(input.ends_with(data), "the tensors are the file's data, in order");
}

}  // namespace tensorbus::fuzz
