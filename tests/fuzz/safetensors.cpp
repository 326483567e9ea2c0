#include "client/cli/safetensors.h"

#include <sys/mman.h>

#include "client/cli/aliasing.h"
#include "daemon/restart/whole_file.h"
#include "tests/fuzz/target.h"

namespace tensorbus::fuzz {
namespace {

std::vector<Storage> make_storages(const std::vector<std::uint64_t>& sizes,
                                   const std::function<void(const std::vector<Tensor>&)>& fill) {
  std::vector<Tensor> tensors;
  std::vector<Storage> storages;
  for (const std::uint64_t size : sizes) {
    if (size > 65536) throw Error(ErrorCode::out_of_memory, "too large");
    const auto bytes = std::make_shared<Bytes>(size);
    storages.push_back(
        tensors.emplace_back(wrap(bytes->data(), {std::ssize(*bytes)}, DType::uint8, bytes)).storage());
  }
  fill(tensors);
  return storages;
}

}  // namespace

void try_input(std::string_view input) {
  const proto::Fd file(memfd_create("input", 0));
  restart::write_at(file, 0, input);
  cli::Checkpoint checkpoint;
  try {
    checkpoint = cli::read_safetensors(fmt::format("/proc/self/fd/{}", file.get()));
    if (const auto note = checkpoint.metadata.extract(cli::views_key))
      checkpoint.tensors = cli::restore_views(checkpoint.tensors, note.mapped(), make_storages);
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
