#include "client/cli/safetensors.h"

#include <sys/mman.h>

#include "client/cli/saved_name.h"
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

// Called apart from from_checkpoint(), where the checksum would turn nearly every input away.
void check_value_note(const cli::Checkpoint& checkpoint) {
  const auto note = checkpoint.metadata.find(cli::value_key);
  if (note == checkpoint.metadata.end()) return;
  cli::Flattened first;
  try {
    first = cli::flatten(cli::unflatten(checkpoint.tensors, note->second, Device::cpu()), "name");
  } catch (const Error&) {
    return;
  }
  require(first.tensors.size() == checkpoint.tensors.size(), "a note that is followed loses no tensor");
  const cli::Flattened second =
      cli::flatten(cli::unflatten(first.tensors, first.note, Device::cpu()), "name");
  require(second.note == first.note, "a value comes back from its note");
}

}  // namespace

void try_input(std::string_view input) {
  const proto::Fd file(memfd_create("input", 0));
  restart::write_at(file, 0, input);
  cli::Checkpoint checkpoint;
  try {
    checkpoint = cli::read_safetensors(fmt::format("/proc/self/fd/{}", file.get()));
    std::ignore = cli::from_checkpoint(checkpoint, Device::cpu(), make_storages);
    if (const auto note = checkpoint.metadata.extract(cli::views_key))
      checkpoint.tensors = cli::restore_views(checkpoint.tensors, note.mapped(), make_storages);
  } catch (const Error&) {
    return;
  }
  check_value_note(checkpoint);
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
