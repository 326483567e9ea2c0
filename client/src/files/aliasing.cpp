#include "client/src/files/aliasing.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <unordered_map>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"

namespace tensorbus::files {
namespace {

using base::invalid;
using nlohmann::json;

constexpr int format_version = 1;

bool is_whole_and_row_major(const Tensor& tensor) {
  if (tensor.offset() != 0 || tensor.size_bytes() != tensor.storage().size_bytes()) return false;
  // Unlike is_contiguous(), this counts the strides that are never stepped along.
  std::uint64_t step = 1;
  for (std::size_t dim = tensor.shape().size(); dim-- > 0;) {
    if (std::cmp_not_equal(tensor.strides()[dim], step)) return false;
    step *= std::max<std::uint64_t>(static_cast<std::uint64_t>(tensor.shape()[dim]), 1);
  }
  return true;
}

struct View {
  std::string key;
  Tensor in_file;
  std::size_t storage;
  std::int64_t offset;
  Dims strides;

  using Place = std::tuple<std::size_t, DType, std::int64_t, Dims, Dims>;
  [[nodiscard]] Place place() const { return {storage, in_file.dtype(), offset, in_file.shape(), strides}; }

  [[nodiscard]] Tensor of(const Storage& bytes) const {
    return {bytes, in_file.dtype(), in_file.shape(), strides, offset};
  }
};

struct Note {
  std::vector<std::uint64_t> sizes;
  std::vector<View> views;
};

std::int64_t read_integer(const json& number) {
  if (!number.is_number_integer()) throw invalid("it has something else in place of an integer");
  return number;
}

Note read_note(const Dict& tensors, const std::string& text) try {
  const json whole = json::parse(text);
  if (read_integer(whole.at("version")) != format_version) throw invalid("it is from a later release");
  Note note;
  for (const json& storage : whole.at("storages")) {
    for (const auto& [key, view] : storage.at("views").items()) {
      const Value* tensor = tensors.find(key);
      if (tensor == nullptr) throw invalid("there is no tensor {}", base::quote(key));
      Dims strides;
      for (const json& stride : view.at("strides")) strides.push_back(read_integer(stride));
      note.views.push_back(
          {key, tensor->tensor(), note.sizes.size(), read_integer(view.at("offset")), strides});
    }
    const std::int64_t bytes = read_integer(storage.at("bytes"));
    if (bytes < 0) throw invalid("it has a storage of {} bytes", bytes);
    note.sizes.push_back(static_cast<std::uint64_t>(bytes));
  }
  return note;
} catch (const json::exception& fault) {
  throw invalid("it cannot be read: {}", base::quote(fault.what()));
}

// Visits the runs of adjacent elements in row-major order, each with its bytes in the file.
template <typename Visit>
void for_each_run(const Tensor& view, const Tensor& in_file, const Visit& visit) {
  if (view.numel() == 0) return;
  const Tensor tight = view.squeeze();
  const Dims& shape = tight.shape();
  const Dims& strides = tight.strides();
  std::size_t outer_dims = shape.size();
  std::int64_t run = 1;
  while (outer_dims > 0 && strides[outer_dims - 1] == run) run *= shape[--outer_dims];

  const auto item = static_cast<std::int64_t>(item_size(view.dtype()));
  const auto run_bytes = static_cast<std::size_t>(run * item);
  const auto* source = static_cast<const std::byte*>(in_file.data<const void>());
  const auto walk = [&](const auto& self, std::size_t dim, std::byte* first) -> void {
    if (dim == outer_dims) return visit(first, std::exchange(source, source + run_bytes), run_bytes);
    for (std::int64_t index = 0; index < shape[dim]; ++index)
      self(self, dim + 1, first + index * strides[dim] * item);
  };
  walk(walk, 0, static_cast<std::byte*>(view.data()));
}

void write_views(const std::vector<View>& views, const std::vector<Tensor>& storages) {
  // Each of these is the first of its equal views, as tied weights are. By storage.
  std::vector<std::map<View::Place, const View*>> written(storages.size());
  const auto check_equal = [](const View& view, const void* left, const void* right, std::size_t bytes) {
    if (bytes > 0 && std::memcmp(left, right, bytes) != 0)
      throw invalid("{} differs from a view that shares its elements", base::quote(view.key));
  };
  for (const View& view : views) {
    const auto [first, is_new] = written[view.storage].try_emplace(view.place(), &view);
    if (is_new) {
      for_each_run(
          view.of(storages[view.storage].storage()), view.in_file,
          [](void* place, const void* source, std::size_t bytes) { std::memcpy(place, source, bytes); });
    } else {
      check_equal(view, view.in_file.data<const void>(), first->second->in_file.data<const void>(),
                  view.in_file.size_bytes());
    }
  }
  // Where views overlap, the file has the elements twice.
  for (const auto& of_storage : written) {
    for (const auto& item : of_storage) {
      const View& view = *item.second;
      const Tensor tensor = view.of(storages[view.storage].storage());
      if (of_storage.size() > 1 || !tensor.is_contiguous())
        for_each_run(tensor, view.in_file, std::bind_front(check_equal, view));
    }
  }
}

}  // namespace

std::optional<std::string> describe_views(const Dict& tensors) {
  struct Group {
    std::size_t views = 0;
    std::optional<std::size_t> index;  // In the note.
  };
  // Views of one storage that must not see each other's writes load as views of two.
  std::unordered_map<Storage, std::map<std::uint32_t, Group>> groups;
  const auto group_of = [&](const Tensor& tensor) -> Group& {
    const Storage& storage = tensor.storage();
    return groups[storage][storage.readonly() ? tensor.flags().private_pages : 0];
  };
  for (const auto& [key, value] : tensors) ++group_of(value.tensor()).views;
  json storages = json::array();
  for (const auto& [key, value] : tensors) {
    const Tensor& tensor = value.tensor();
    Group& group = group_of(tensor);
    if (group.views == 1 && is_whole_and_row_major(tensor)) continue;
    if (!group.index) group.index = storages.size();
    json& storage = storages[*group.index];
    storage["bytes"] = tensor.storage().size_bytes();
    storage["views"][std::get<std::string>(key.value)] = {{"offset", tensor.offset()},
                                                          {"strides", tensor.strides()}};
  }
  if (storages.empty()) return std::nullopt;
  return json{{"version", format_version}, {"storages", storages}}.dump();
}

Dict restore_views(const Dict& tensors, const std::string& note, const MakeStorages& make_storages) {
  const Note read = read_note(tensors, note);
  const std::vector<Storage> storages =
      make_storages(read.sizes, [&](const std::vector<Tensor>& bytes) { write_views(read.views, bytes); });
  Dict restored = tensors;
  // Equal views, as tied weights are, become one tensor.
  std::map<View::Place, Tensor> made;
  for (const View& view : read.views) {
    const Tensor tensor = view.of(storages[view.storage]);
    restored.set(view.key, made.try_emplace(view.place(), tensor).first->second);
  }
  return restored;
}

}  // namespace tensorbus::files
