// Sends ten frames and ends the stream. Run `consumer` before, meanwhile or afterwards.
#include <cstdint>
#include <iostream>

#include <tensorbus/tensorbus.h>

int main() try {
  tensorbus::Bus bus = tensorbus::connect();
  tensorbus::Channel frames = bus.channel("frames");
  for (std::uint8_t index = 0; index < 10; ++index) {
    const tensorbus::Tensor image = bus.zeros({3, 1080, 1920}, tensorbus::DType::uint8);
    image.data<std::uint8_t>()[0] = index;
    frames.send(tensorbus::Dict{{"image", image}, {"red", image.select(0, 0)}, {"index", index}});
  }
  frames.finish();
} catch (const std::exception& failure) {
  std::cerr << "producer: " << failure.what() << '\n';
  return 1;
}
