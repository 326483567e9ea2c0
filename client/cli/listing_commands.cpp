#include <unordered_map>

#include <fmt/ranges.h>

#include "base/text.h"
#include "client/cli/commands.h"
#include "client/cli/leaves.h"
#include "client/cli/reports.h"

namespace tensorbus::cli {
namespace {

using base::describe_bytes;

std::string_view kind_of(const Storage& storage) {
  if (storage.kind() == StorageKind::cuda) return "cuda";
  return storage.kind() == StorageKind::meta ? "meta" : "cpu";
}

std::string remarks_on(const Storage& storage) {
  std::string remarks = storage.readonly() ? "  readonly" : "";
  if (const auto uuid = storage.device_uuid()) remarks += "  on " + *uuid;
  if (storage.borrowed()) remarks += storage.is_valid() ? "  borrowed" : "  borrowed, and its owner has gone";
  return remarks;
}

// The host's part of a report, or one GPU's.
void print_memory(const Json& report) {
  std::vector<Row> totals;
  for (const auto& [key, item] : report.items()) {
    const std::size_t unit = key.find("_bytes");
    if (item.is_string()) totals.push_back({"device", item});
    if (item.is_number())
      totals.push_back({key.substr(0, unit), unit == std::string::npos ? item.dump() : describe_bytes(item)});
  }
  print_table(totals);
  std::vector<Row> rows{{}, {"LARGEST HOLDERS", "SIZE"}};
  for (const Json& holder : report["largest_holders"])
    rows.push_back({holder["description"], describe_bytes(holder["bytes"])});
  if (!report["largest_holders"].empty()) print_table(rows);
}

std::vector<std::string_view> flags_of(const Tensor& tensor) {
  std::vector<std::string_view> names;
  if (tensor.flags().conjugate) names.emplace_back("conjugate");
  if (tensor.flags().negative) names.emplace_back("negative");
  if (tensor.flags().requires_grad) names.emplace_back("requires_grad");
  if (tensor.flags().parameter) names.emplace_back("parameter");
  return names;
}

// A value's storages. The three lists run in step.
struct Contents {
  std::vector<Storage> storages;
  std::vector<std::vector<Leaf>> views;
  std::vector<std::vector<std::string>> holders;
};

Contents contents_of(Bus& bus, const Value& value) {
  Contents contents;
  std::unordered_map<Storage, std::size_t> index_of;
  for (Leaf& leaf : leaves_of(value)) {
    const bool is_tensor = leaf.value->kind() == Value::Kind::tensor;
    if (!is_tensor && leaf.value->kind() != Value::Kind::storage) continue;
    const Storage& storage = is_tensor ? leaf.value->tensor().storage() : leaf.value->storage();
    const auto [entry, is_new] = index_of.try_emplace(storage, contents.storages.size());
    if (is_new) {
      contents.storages.push_back(storage);
      contents.views.emplace_back();
    }
    if (is_tensor) contents.views[entry->second].push_back(std::move(leaf));
  }
  contents.holders = bus.holders(contents.storages);
  return contents;
}

Json storages_as_json(const Contents& contents) {
  Json storages = Json::array();
  for (std::size_t index = 0; index < contents.storages.size(); ++index) {
    Json views = Json::array();
    for (const auto& [path, value] : contents.views[index]) {
      const Tensor& view = value->tensor();
      views.push_back({{"path", path},
                       {"dtype", to_string(view.dtype())},
                       {"shape", view.shape()},
                       {"strides", view.strides()},
                       {"offset", view.offset()},
                       {"flags", flags_of(view)}});
      if (view.stands_for()) views.back()["stands_for"] = view.device().name();
    }
    const Storage& storage = contents.storages[index];
    storages.push_back({{"id", storage.id().value_or("")},
                        {"kind", kind_of(storage)},
                        {"bytes", storage.size_bytes()},
                        {"readonly", storage.readonly()},
                        {"holders", contents.holders[index]},
                        {"views", std::move(views)}});
    if (const auto uuid = storage.device_uuid()) {
      storages.back().update(
          {{"device", *uuid}, {"borrowed", storage.borrowed()}, {"valid", storage.is_valid()}});
    }
  }
  return storages;
}

void print_storages(const Contents& contents) {
  for (std::size_t index = 0; index < contents.storages.size(); ++index) {
    const Storage& storage = contents.storages[index];
    fmt::print("\nstorage {}  {}  {}{}\n  held by {}\n", storage.id().value_or(""), kind_of(storage),
               describe_bytes(storage.size_bytes()), remarks_on(storage),
               fmt::join(contents.holders[index], ", "));
    std::vector<Row> rows;
    for (const auto& [path, value] : contents.views[index]) {
      const Tensor& view = value->tensor();
      rows.push_back({"", printable(path), std::string(to_string(view.dtype())),
                      fmt::format("shape {}", view.shape()), fmt::format("strides {}", view.strides()),
                      fmt::format("offset {}", view.offset()),
                      fmt::format("{}", fmt::join(flags_of(view), " ")),
                      view.stands_for() ? "stands for " + view.device().name() : ""});
    }
    print_table(rows);
  }
}

}  // namespace

void show_value(Bus& bus, const std::string& name, Format format) {
  const Versioned stored = bus.inspect(name);
  const Contents contents = contents_of(bus, stored.value);
  if (format == Format::json) {
    return print_json({{"name", name},
                       {"kind", "value"},
                       {"version", stored.version},
                       {"metadata", stored.metadata},
                       {"storages", storages_as_json(contents)}});
  }
  print_table({{"name", printable(name)},
               {"version", std::to_string(stored.version)},
               {"kind", std::string(to_string(stored.value.kind()))},
               {"storages", std::to_string(contents.storages.size())}});
  print_storages(contents);
}

void stats(Bus bus, Format format) {
  const Json report = as_json(bus.stats());
  if (format == Format::json) return print_json(report);
  print_memory(report);
  for (const Json& device : report["devices"]) {
    fmt::print("\n");
    print_memory(device);
  }
}

}  // namespace tensorbus::cli
