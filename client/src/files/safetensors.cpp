#include "client/src/files/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/text.h"
#include "client/src/files/atomic_file.h"
#include "client/src/files/checksum.h"
#include "client/src/files/file_format.h"
#include "proto/limits.h"

namespace tensorbus::files {
namespace {

using base::invalid;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::uint64_t max_header_bytes = 100'000'000;
constexpr const char* metadata_key = "__metadata__";

struct TypeName {
  std::string_view name;
  DType dtype;
};

constexpr auto type_names = std::to_array<TypeName>({
    {"BOOL", DType::boolean},
    {"U8", DType::uint8},
    {"I8", DType::int8},
    {"U16", DType::uint16},
    {"I16", DType::int16},
    {"U32", DType::uint32},
    {"I32", DType::int32},
    {"U64", DType::uint64},
    {"I64", DType::int64},
    {"F16", DType::float16},
    {"BF16", DType::bfloat16},
    {"F32", DType::float32},
    {"F64", DType::float64},
    {"C64", DType::complex64},
    {"F8_E4M3", DType::float8_e4m3fn},
    {"F8_E4M3FNUZ", DType::float8_e4m3fnuz},
    {"F8_E5M2", DType::float8_e5m2},
    {"F8_E5M2FNUZ", DType::float8_e5m2fnuz},
    {"F8_E8M0", DType::float8_e8m0fnu},
    {"F4", DType::float4_e2m1fn_x2},  // The file's shape counts values, and ours counts pairs.
});

struct MappedFile {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

MappedFile map_file(const std::filesystem::path& path) {
  const base::Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) throw base::file_failure("open", path);
  if (!S_ISREG(status.st_mode)) throw invalid("{} is not a regular file", base::quote(path.native()));
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return {};
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) throw base::file_failure("map", path);
  madvise(data, size, MADV_SEQUENTIAL);
  return {{static_cast<const std::byte*>(data), size}, {data, [size](void* start) { munmap(start, size); }}};
}

// Leaves `file` with the data that follows the header.
json take_header(std::span<const std::byte>& file) {
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  std::uint64_t length = 0;
  if (text.size() < sizeof length) throw invalid("it is truncated: it has only {} bytes", text.size());
  std::memcpy(&length, text.data(), sizeof length);
  // A header's length can spell another format's signature, so a file that starts well is not asked.
  const bool starts_well = length <= max_header_bytes && text.substr(sizeof length).starts_with('{');
  if (const auto format = starts_well ? std::nullopt : format_of_content(text))
    throw invalid("it is {}, not a safetensors file. {}", format->name, format->advice);
  if (length > max_header_bytes)
    throw invalid("it is not a safetensors file: its header claims {} bytes", length);
  if (length > text.size() - sizeof length) {
    throw invalid("it is truncated: its header takes {} bytes, and the file has {}", length, text.size());
  }
  file = file.subspan(sizeof length + length);
  try {
    json header = json::parse(text.substr(sizeof length, length));
    if (!header.is_object()) throw invalid("its header is not a JSON object");
    return header;
  } catch (const json::exception& fault) {
    throw invalid("its header is not JSON: {}", base::quote(fault.what()));
  }
}

std::map<std::string, std::string> read_metadata(const json& metadata) {
  if (metadata.is_null()) return {};
  if (!metadata.is_object() || !std::ranges::all_of(metadata, &json::is_string)) {
    throw invalid("its {} does not map strings to strings", metadata_key);
  }
  return metadata;
}

Dims read_sizes(const json& entry, const char* field) {
  const auto is_size = [](const json& item) {
    return item.is_number_unsigned() && item.get<std::int64_t>() >= 0;
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    throw invalid("its {} is not a list of sizes", field);
  }
  return list->get<Dims>();
}

DType read_dtype(const json& entry) {
  const auto field = entry.find("dtype");
  if (field == entry.end() || !field->is_string()) throw invalid("it has no dtype");
  const auto& name = field->get_ref<const std::string&>();
  const auto* known = std::ranges::find(type_names, name, &TypeName::name);
  if (known == type_names.end()) throw invalid("its dtype {} is not supported", base::quote(name));
  return known->dtype;
}

struct Entry {
  std::string name;
  std::uint64_t begin;
  std::uint64_t end;
  Tensor tensor;
};

Entry read_entry(const std::string& name, const json& entry, const MappedFile& data) try {
  const DType dtype = read_dtype(entry);
  Dims shape = read_sizes(entry, "shape");
  if (dtype == DType::float4_e2m1fn_x2) {
    if (shape.empty() || shape.back() % 2 != 0) throw invalid("the last size of an F4 tensor must be even");
    shape.back() /= 2;
  }
  const Dims offsets = read_sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    throw invalid("its data_offsets are not a start and an end");
  const auto begin = static_cast<std::uint64_t>(offsets[0]);
  const auto end = static_cast<std::uint64_t>(offsets[1]);
  if (end > data.bytes.size()) {
    throw invalid("the file is truncated: this ends at byte {} of the data, and there are {}", end,
                  data.bytes.size());
  }
  Tensor tensor = wrap(data.bytes.data() + begin, std::move(shape), dtype, data.owner);
  if (tensor.size_bytes() != end - begin) {
    throw invalid("its shape and dtype need {} bytes, and its data_offsets give {}", tensor.size_bytes(),
                  end - begin);
  }
  return {name, begin, end, std::move(tensor)};
} catch (const Error& fault) {
  throw invalid("tensor {}: {}", base::quote(name), fault.what());
}

Checkpoint read_mapped(MappedFile file) {
  const json header = take_header(file.bytes);
  Checkpoint checkpoint;
  std::vector<Entry> entries;
  for (const auto& [name, entry] : header.items()) {
    if (name == metadata_key) {
      checkpoint.metadata = read_metadata(entry);
    } else {
      entries.push_back(read_entry(name, entry, file));
    }
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end, entry.name); });
  std::uint64_t covered = 0;
  for (Entry& entry : entries) {
    if (entry.begin < covered) throw invalid("tensor {} overlaps the one before it", base::quote(entry.name));
    if (entry.begin > covered) throw invalid("there is a gap before tensor {}", base::quote(entry.name));
    covered = entry.end;
    checkpoint.tensors.set(std::move(entry.name), std::move(entry.tensor));
  }
  if (covered < file.bytes.size())
    throw invalid("its last {} bytes belong to no tensor", file.bytes.size() - covered);
  return checkpoint;
}

json describe_entry(const std::string& name, const Tensor& tensor, std::uint64_t begin) {
  const auto refusal = [&](std::string_view reason) {
    return invalid("cannot save {}: {}", base::quote(name), reason);
  };
  const auto* known = std::ranges::find(type_names, tensor.dtype(), &TypeName::dtype);
  if (known == type_names.end())
    throw refusal(fmt::format("safetensors has no {}", to_string(tensor.dtype())));
  if (name == metadata_key) throw refusal("safetensors reserves that name");
  if (tensor.storage().kind() == StorageKind::meta) throw refusal("a meta tensor has no bytes");
  if (tensor.flags().conjugate || tensor.flags().negative) {
    throw refusal("safetensors has no conjugate or negative flag");
  }
  json shape = tensor.shape();
  if (tensor.dtype() == DType::float4_e2m1fn_x2) {
    if (shape.empty()) throw refusal("safetensors has no F4 scalar");
    shape.back() = 2 * static_cast<std::uint64_t>(tensor.shape().back());
  }
  return {{"dtype", known->name}, {"shape", shape}, {"data_offsets", {begin, begin + tensor.size_bytes()}}};
}

void write_header(const json& header, AtomicFile& file) {
  std::string text = header.dump();
  const std::uint64_t length = proto::round_up(text.size(), sizeof length);
  if (length > max_header_bytes) {
    throw invalid(
        "cannot save: the keys, and the items that are not tensors, take {} bytes, and a safetensors header "
        "may have {}. Keep large bytes in a tensor.",
        length, max_header_bytes);
  }
  text.resize(length, ' ');
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(std::as_bytes(std::span(text)));
}

// Goes through a buffer of bounded size, whatever the strides are. No other process can change the bytes that
// `write` gets, so they match their checksum.
void write_elements(const Tensor& tensor, const std::function<void(std::span<const std::byte>)>& write) {
  constexpr std::uint64_t most_at_once = 8 << 20;
  if (tensor.size_bytes() > most_at_once) {
    const Tensor rows = tensor.squeeze();
    const std::int64_t half = rows.shape().front() / 2;
    write_elements(rows.slice(0, 0, half), write);
    write_elements(rows.slice(0, half, std::nullopt), write);
  } else if (tensor.is_contiguous() && tensor.storage().kind() == StorageKind::cpu &&
             tensor.storage().readonly()) {
    write({static_cast<const std::byte*>(tensor.data<const void>()), tensor.size_bytes()});
  } else {
    Bytes buffer(tensor.size_bytes());
    tensor.copy_to(buffer.data());
    write(buffer);
  }
}

}  // namespace

Checkpoint read_safetensors(const std::filesystem::path& path) {
  MappedFile file = map_file(path);
  try {
    return read_mapped(std::move(file));
  } catch (const Error& fault) {
    throw invalid("cannot read {}: {}", base::quote(path.native()), fault.what());
  }
}

void write_safetensors(const std::filesystem::path& path, const Checkpoint& checkpoint,
                       const OnProgress& on_progress) {
  // The format allows no padding, so wider types go first to keep every tensor aligned.
  std::multimap<std::size_t, const Dict::Item*, std::greater<>> by_width;
  for (const Dict::Item& item : checkpoint.tensors)
    by_width.emplace(item_size(item.second.tensor().dtype()), &item);

  json header = json::object();
  if (!checkpoint.metadata.empty()) header[metadata_key] = checkpoint.metadata;
  std::uint64_t total = 0;
  for (const auto& [width, item] : by_width) {
    const auto& name = std::get<std::string>(item->first.value);
    header[name] = describe_entry(name, item->second.tensor(), total);
    total += item->second.tensor().size_bytes();
  }
  const bool has_checksum = checkpoint.metadata.contains(checksum_key);
  // It keeps the room for the real one.
  if (has_checksum) header[metadata_key][checksum_key] = Fletcher4().text();

  AtomicFile file(path);
  write_header(header, file);
  std::uint64_t written = 0;
  TensorSums sums;
  for (const auto& [width, item] : by_width) {
    Fletcher4& sum = sums[std::get<std::string>(item->first.value)];
    write_elements(item->second.tensor(), [&](std::span<const std::byte> bytes) {
      if (has_checksum) sum.add(bytes);
      file.write(bytes);
      if (on_progress) on_progress(written += bytes.size(), total);
    });
  }
  if (has_checksum) {
    header[metadata_key][checksum_key] = checksum_of(checkpoint, sums);
    file.rewind();
    write_header(header, file);
  }
  file.commit();
}

}  // namespace tensorbus::files
