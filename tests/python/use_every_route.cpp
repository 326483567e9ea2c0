// For test_faults.py. At each line of input it connects, uses every route, lets everything go, and prints
// "ok" or the error. A wrong byte ends it.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include <tensorbus/tensorbus.h>

namespace {

void check(const tensorbus::Value& value, std::uint8_t byte) {
  const tensorbus::Tensor& tensor = value.tensor();
  if (tensor.data<const std::uint8_t>()[tensor.numel() - 1] != byte) std::abort();
}

void use_every_route() {
  constexpr std::int64_t bytes = 3 << 20;
  tensorbus::Bus bus = tensorbus::connect();
  const tensorbus::Tensor made = bus.zeros({bytes}, tensorbus::DType::uint8);
  made.data<std::uint8_t>()[bytes - 1] = 1;
  bus.put("sealed", made, {.readonly = true});
  check(bus.get("sealed"), 1);
  check(bus.get("theirs"), 2);
  check(bus.redeem(bus.ticket(made, {.linger = tensorbus::no_wait})), 1);
  check(bus.materialize(bus.empty({bytes}, tensorbus::DType::uint8, tensorbus::Device::meta())), 0);
  tensorbus::Subscription news = bus.subscribe("news", {.overflow = tensorbus::Overflow::drop_oldest});
  bus.publish("news", made);
  check(news.recv(), 1);

  const pid_t child = fork();
  if (child == 0) {
    check(made, 1);
    _exit(EXIT_SUCCESS);
  }
  if (int status = 0; child > 0 && (waitpid(child, &status, 0) != child || status != 0)) std::abort();
  bus.delete_name("sealed");
}

}  // namespace

int main() {
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  std::cout << "ready" << std::endl;
  for (std::string line; getline(std::cin, line);) {
    try {
      use_every_route();
      std::cout << "ok" << std::endl;
    } catch (const tensorbus::Error& failure) {
      std::cout << failure.what() << std::endl;
    }
  }
}
