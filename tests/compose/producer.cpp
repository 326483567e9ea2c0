// Sends 1 GiB of aliasing views with a meta tensor, trades a write with each consumer, and serves calls until
// it is killed.
#include <iostream>
#include <numeric>

#include <tensorbus/tensorbus.h>

int main() try {
  using tensorbus::DType;
  constexpr std::int64_t rows = 1 << 13;
  constexpr std::int64_t columns = 1 << 14;
  constexpr std::int64_t consumers = 2;
  tensorbus::Bus bus = tensorbus::connect();

  const tensorbus::Tensor matrix = bus.empty({rows, columns}, DType::int64);
  std::iota(matrix.data<std::int64_t>(), matrix.data<std::int64_t>() + matrix.numel(), 0);
  const tensorbus::Tensor notes = bus.zeros({consumers, 2}, DType::int64);
  const tensorbus::Tensor plan = bus.empty({1 << 20, 1 << 20}, DType::uint8, tensorbus::Device::meta());
  for (std::int64_t index = 0; index < consumers; ++index) {
    bus.channel("work").send(tensorbus::Dict{{"matrix", matrix},
                                             {"transposed", matrix.transpose(0, 1)},
                                             {"last row", matrix.select(0, rows - 1)},
                                             {"plan", plan},
                                             {"plan's row", plan.select(0, 1)},
                                             {"note", notes.select(0, index)},
                                             {"index", index}});
  }
  for (std::int64_t answered = 0; answered < consumers; ++answered) {
    const std::int64_t index = bus.channel("written").recv().integer();
    auto* const note = notes.select(0, index).data<std::int64_t>();
    if (note[0] != 100 + index) throw std::runtime_error("a consumer's write did not arrive");
    note[1] = 200 + index;
    bus.put("answered " + std::to_string(index), true);
  }
  for (tensorbus::Request& request : bus.serve("row sums")) {
    const tensorbus::Tensor& numbers = request.value().tensor();
    for (std::int64_t row = 0; row < numbers.shape().at(0); ++row) {
      const auto* const first = numbers.select(0, row).data<const std::int64_t>();
      request.send(std::accumulate(first, first + numbers.shape().at(1), std::int64_t{0}));
    }
    request.reply();
  }
} catch (const std::exception& failure) {
  std::cerr << "producer: " << failure.what() << '\n';
  return 1;
}
