#include "client/src/files/safetensors.h"

#include <sys/mman.h>

#include "client/src/files/saved_name.h"
#include "daemon/store/whole_file.h"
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
void check_value_note(const files::Checkpoint& checkpoint) {
  const auto note = checkpoint.metadata.find(files::value_key);
  if (note == checkpoint.metadata.end()) return;
  files::Flattened first;
  try {
    first = files::flatten(files::unflatten(checkpoint.tensors, note->second, Device::cpu()), "name");
  } catch (const Error&) {
    return;
  }
  require(first.tensors.size() == checkpoint.tensors.size(), "a note that is followed loses no tensor");
  const files::Flattened second =
      files::flatten(files::unflatten(first.tensors, first.note, Device::cpu()), "name");
  require(second.note == first.note, "a value comes back from its note");
}

}  // namespace

void try_input(std::string_view input) {
  const base::Fd file(memfd_create("input", 0));
  store::write_at(file, 0, input);
  files::Checkpoint checkpoint;
  try {
    checkpoint = files::read_safetensors(fmt::format("/proc/self/fd/{}", file.get()));
    std::ignore = files::from_checkpoint(checkpoint, Device::cpu(), make_storages);
    if (const auto note = checkpoint.metadata.extract(files::views_key))
      checkpoint.tensors = files::restore_views(checkpoint.tensors, note.mapped(), make_storages);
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
