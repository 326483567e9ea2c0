#include "client/python/native/names.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/codec/values.h"
#include "client/python/native/waits.h"

namespace tensorbus::python {
namespace {

using nb::literals::operator""_a;
using FilePath = std::filesystem::path;
using Tag = std::optional<std::string>;

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes as_python_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

PyValue seal(Bus& self, const PyValue& value, const PyValue* previous, Device upload_to) {
  return {
      self.seal(value.value, {value.stream, previous != nullptr ? &previous->value : nullptr, upload_to})};
}

std::uint64_t put(Bus& self, std::string_view name, const PyValue& value, bool readonly,
                  std::optional<bool> copy, const Tag& tag, const nb::bytes& metadata,
                  const nb::bytes& cache) {
  const PutOptions options{.readonly = readonly,
                           .copy = copy_policy(copy),
                           .metadata = string_of(metadata),
                           .stream = value.stream,
                           .tag = tag,
                           .cache = string_of(cache)};
  const WithoutGil released;
  return self.put(name, value.value, options);
}

// The version, the value, the tag and the metadata.
std::tuple<std::uint64_t, PyValue, Tag, nb::bytes> get(Bus& self, std::string_view name,
                                                       std::uint64_t newer_than, Patience patience) {
  Versioned found =
      wait_for(patience, [&](Timeout timeout) { return self.get_versioned(name, newer_than, timeout); });
  return {found.version, PyValue{std::move(found.value)}, found.tag, as_python_bytes(found.metadata)};
}

// `make` gives the value, whether it is evictable, and its cache.
std::pair<std::uint64_t, PyValue> get_or_create(Bus& self, std::string_view name, const nb::callable& make,
                                                const Tag& tag, bool readonly, std::uint64_t newer_than,
                                                Patience patience) {
  nb::object made;
  const auto run_make = [&](PutOptions& how) {
    const WithGil held;
    made = call(make);
    how.evictable = nb::cast<bool>(made[1]);
    how.cache = string_of(nb::cast<nb::bytes>(made[2]));
    return nb::cast<const PyValue&>(made[0]).value;
  };
  Versioned stored = wait_for(patience, [&](Timeout timeout) {
    return self.get_or_create_versioned(name, run_make, {tag, readonly, timeout, {}, newer_than});
  });
  return {stored.version, PyValue{std::move(stored.value)}};
}

std::vector<std::string> names(Bus& self) {
  std::vector<std::string> names;
  for (NameInfo& info : self.names()) names.push_back(std::move(info.name));
  return names;
}

// Lets Ctrl-C end a long copy. It asks seldom, since another thread may be slow to give up the GIL.
OnProgress signal_checker() {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds period{100};
  return [next = Clock::now() + period, period](std::uint64_t /*done*/, std::uint64_t /*total*/) mutable {
    if (Clock::now() < next) return;
    const WithGil held;
    call_python([] { return PyErr_CheckSignals() == 0 ? Py_NewRef(Py_None) : nullptr; });
    next = Clock::now() + period;
  };
}

std::uint64_t save(Bus& self, std::string_view name, const FilePath& file) {
  return self.save(name, file, signal_checker()).version;
}

std::pair<std::uint64_t, std::vector<std::string>> load(Bus& self, std::string_view name,
                                                        const FilePath& source, Device device,
                                                        const Tag& tag) {
  FileReport report = self.load(name, source, {device, tag, signal_checker()});
  return {report.version, std::move(report.warnings)};
}

std::pair<PyValue, Tag> read_file(const WeightsFile& self, Bus& bus) {
  NameContents contents = self.read_exactly(bus);
  return {PyValue{std::move(contents.value)}, contents.tag};
}

void write_value(const FilePath& file, const PyValue& value, const Tag& tag, const std::string& metadata) {
  write_file(file, {value.value, metadata, tag}, "value", signal_checker());
}

}  // namespace

void bind_names(nb::module_& module, nb::class_<Bus>& bus) {
  nb::class_<NameInfo>(module, "NameInfo")
      .def_ro("version", &NameInfo::version)
      .def_ro("tag", &NameInfo::tag)
      .def_ro("evictable", &NameInfo::evictable)
      .def_prop_ro("cache", [](const NameInfo& self) { return as_python_bytes(self.cache); });
  bus.def("seal", seal, "value"_a, "previous"_a.none() = nb::none(), "upload_to"_a = Device::cpu(),
          ReleasesGil())
      .def("put", put, "name"_a, "value"_a, "readonly"_a, "copy"_a.none(), "tag"_a.none() = nb::none(),
           "metadata"_a = nb::bytes(""), "cache"_a = nb::bytes(""))
      .def("get", get)
      .def(
          "inspect", [](Bus& self, std::string_view name) { return PyValue{self.inspect(name).value}; },
          ReleasesGil())
      .def("describe", &Bus::describe, ReleasesGil())
      .def("get_or_create", get_or_create, "name"_a, "make"_a, "tag"_a.none(), "readonly"_a, "newer_than"_a,
           "patience"_a)
      .def("delete", &Bus::delete_name, ReleasesGil())
      .def("names", names, ReleasesGil())
      .def("save", save, ReleasesGil())
      .def("load", load, "name"_a, "source"_a, "device"_a, "tag"_a.none(), ReleasesGil());
  nb::class_<WeightsFile>(module, "WeightsFile")
      .def(nb::init<const FilePath&>(), ReleasesGil())
      .def("metadata", &WeightsFile::metadata)
      .def("read", read_file, ReleasesGil());
  module.def("write_file", write_value, "file"_a, "value"_a, "tag"_a.none(), "metadata"_a, ReleasesGil());
}

}  // namespace tensorbus::python
