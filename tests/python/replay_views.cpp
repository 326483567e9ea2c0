// Applies view operations to a meta tensor, for test_meta_views.py to hold against torch. Each line of input
// is [name, arguments...]. Each line of output is [shape, strides, offset, storage's bytes], or null.
#include <iostream>

#include <tensorbus/tensorbus.h>
#include <nlohmann/json.hpp>

namespace {

using nlohmann::json;
using tensorbus::Dims;
using tensorbus::DType;
using tensorbus::Tensor;

Tensor apply_to(Tensor tensor, const json& step, tensorbus::Bus& bus) {
  const std::string name = step.at(0);
  const auto number = [&](std::size_t index) { return step.at(index).get<std::int64_t>(); };
  const auto dims = [&](std::size_t index) { return step.at(index).get<Dims>(); };
  if (name == "empty") return bus.empty(dims(1), DType::int16, tensorbus::Device::meta());
  if (name == "slice") return tensor.slice(number(1), number(2), number(3), number(4));
  if (name == "select") return tensor.select(number(1), number(2));
  if (name == "transpose") return tensor.transpose(number(1), number(2));
  if (name == "permute") return tensor.permute(dims(1));
  if (name == "view") return tensor.view(dims(1));
  if (name == "expand") return tensor.expand(dims(1));
  if (name == "squeeze") return tensor.squeeze(number(1));
  if (name == "unsqueeze") return tensor.unsqueeze(number(1));
  if (name == "as_strided") return tensor.as_strided(dims(1), dims(2), number(3));
  if (name == "contiguous") return tensor.contiguous();
  if (name == "set_storage") return tensor.set_storage(tensor.storage(), number(1), dims(2), dims(3));
  throw std::logic_error("there is no operation " + name);
}

}  // namespace

int main() try {
  tensorbus::Bus bus = tensorbus::connect();
  Tensor tensor = bus.empty({}, DType::int16, tensorbus::Device::meta());
  for (std::string line; std::getline(std::cin, line);) {
    json result;
    try {
      tensor = apply_to(tensor, json::parse(line), bus);
      result =
          json::array({tensor.shape(), tensor.strides(), tensor.offset(), tensor.storage().size_bytes()});
    } catch (const tensorbus::Error& refusal) {
      if (refusal.code() != tensorbus::ErrorCode::invalid_argument) throw;
    }
    std::cout << result << '\n' << std::flush;
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
