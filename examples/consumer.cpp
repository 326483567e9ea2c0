// Prints what `producer` sends, until the stream ends.
#include <cstdint>
#include <iostream>

#include <tensorbus/tensorbus.h>

int main() try {
  for (const tensorbus::Value& frame : tensorbus::connect().channel("frames")) {
    const tensorbus::Tensor& red = frame.at("red").tensor();
    const bool is_view = red.storage() == frame.at("image").tensor().storage();
    std::cout << "frame " << frame.at("index").integer() << ": first pixel " << +red.data<std::uint8_t>()[0]
              << ", red is " << (is_view ? "a view" : "a copy") << '\n';
  }
} catch (const std::exception& failure) {
  std::cerr << "consumer: " << failure.what() << '\n';
  return 1;
}
